"""Keep a framework's collectives from hanging the job while it writes the checkpoint of a device OOM."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from oomguard.distributed import internals
from oomguard.distributed.votes import Occasion, Votes
from oomguard.errors import CannotRecover
from oomguard.introspection.collectives import CollectiveListener


class SavingAlone(CollectiveListener):
    """The other ranks wait in another collective. So a barrier is left out, and any other is refused."""

    def collective(self, operator: Any, arguments: Sequence[Any], launch: Callable[[], Any]) -> Any:
        call = internals.Collective(operator, arguments)
        if call.name != "barrier":
            raise CannotRecover(
                f"saving takes a collective (`{call.name}`), and the other ranks are in a step"
            )
        return call.finished_result()


class SavingTogether(CollectiveListener):
    """Gathering shards takes device memory. A rank that runs out of it comes to another collective."""

    def __init__(self, votes: Votes) -> None:
        self._votes, self._are_in_step = votes, True

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        with suppress(CannotRecover):
            self.require_all_at("the end")

    def collective(self, operator: Any, arguments: Sequence[Any], launch: Callable[[], Any]) -> Any:
        self.require_all_at(internals.Collective(operator, arguments).kind())
        return launch()

    def require_all_at(self, place: str) -> None:
        if self._are_in_step:
            number = zlib.crc32(place.encode())
            highest, lowest, _ = self._votes.go_on(Occasion.SAVING, number, -number)
            self._are_in_step = highest == -lowest
        if not self._are_in_step:
            raise CannotRecover("writing it failed on some of the ranks, probably for lack of device memory")
