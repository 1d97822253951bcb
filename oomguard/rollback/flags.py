"""Keep a rollback from losing a flag that a signal handler or another thread has set.

Nothing shows who set a flag, but if the step did, the retry will too. So every flag is reverted, and those
that the retry does not set are set again when the batch ends.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

from oomguard.introspection.objects import PLAIN_TYPES
from oomguard.introspection.operators import OperatorMode, uncompiled
from oomguard.rollback.objects import ABSENT, Change


def is_flag(change: Change) -> bool:
    """Whether the new value is a bool, or a plain value in place of none, such as a signal's number."""
    is_first = (change.old is None or change.old is ABSENT) and type(change.new) in PLAIN_TYPES
    return type(change.new) is bool or is_first


class RevertedFlags(OperatorMode):
    """The flags that a rollback has reverted, and that no retry has set again."""

    def __init__(self) -> None:
        super().__init__()
        self._flags: dict[tuple[int, Any], tuple[MutableMapping[Any, Any], Change]] = {}
        self._times_reverted: Counter[tuple[int, Any]] = Counter()
        self.may_be_temporary = False

    def add(self, holder: MutableMapping[Any, Any], change: Change, step_was_interrupted: bool) -> None:
        self._flags[id(holder), change.key] = holder, change
        self._times_reverted[id(holder), change.key] += 1
        self.may_be_temporary |= step_was_interrupted

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Check the flags at each operator of a retry, since a step may set one and then clear it."""
        with uncompiled(), self:
            yield

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._forget_those_set()
        return op(*args, **kwargs)

    run_higher_order = run

    def set_again(self, batch_has_run: bool) -> None:
        """If no attempt has succeeded, a flag that several of them set is the step's, and stays reverted."""
        self._forget_those_set()
        for key, (holder, change) in self._flags.items():
            if batch_has_run or self._times_reverted[key] == 1:
                holder[change.key] = change.new

    def _forget_those_set(self) -> None:
        flags = self._flags.items()
        self._flags = {key: (held, one) for key, (held, one) in flags if held.get(one.key, ABSENT) is one.old}
