"""Recognise the state with which people try the guard out, which must see every call of the step.

They raise an OOM above some batch size or on the nth call, and note the sizes in a list. Rolled back, such
a counter would raise again for ever, and such a list would show nothing.
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from oomguard.caveats import Caveat
from oomguard.diagnostics.figures import figures
from oomguard.diagnostics.recognise import classify
from oomguard.objects import PLAIN_TYPES, is_metric, is_users
from oomguard.snapshot.changes import Change
from oomguard.snapshot.snapshot import Snapshot

_BEYOND_ANY_DEVICE = 2**38  # Bytes.
# How many counters are tried as the cause of an injected OOM, and for how many calls in a row one may raise.
_MAX_COUNTERS = _MAX_INJECTED = 8


@dataclass
class InjectionProfile:
    """What the batches so far have shown about one step.

    Attributes:
        raises: It has raised an OOM itself.
        keeps_results: It collects other values, which a list of sizes may be there to weight.
        results: The lists that have held something else than sizes.
    """

    raises: bool = False
    keeps_results: bool = False
    results: set[str] = field(default_factory=set)


class InjectionState:
    """Chooses the changes that one batch's snapshot leaves alone.

    Attributes:
        calls: The rows of each call so far.
        counters: The names of the counters that are left, so that they get past their OOM.
        has_raised: The step has provoked the last OOM on purpose.
        was_mistaken: A list that it has left has turned out to hold results.
    """

    has_raised = was_mistaken = False

    def __init__(self, profile: InjectionProfile) -> None:
        self._profile = profile
        self.calls: list[int] = []
        self.counters: set[str] = set()
        self._sizes: set[str] = set()

    def __call__(self, changes: Sequence[Change]) -> set[str]:
        profile, sizes = self._profile, set[str]()
        for change in changes:
            name = change.place.name
            if change.kind == "appended" and name not in profile.results and self._are_sizes(change.new):
                sizes.add(name)
            elif name not in self.counters and not is_metric(change.owner):
                profile.results.update([name] * (change.kind == "appended"))
                profile.keeps_results |= _is_result(change)
        if not profile.raises and (profile.keeps_results or len(sizes) > 1):
            sizes = set()
        self.was_mistaken |= bool(self._sizes - sizes)
        self._sizes = sizes
        return sizes | self.counters

    def note_oom(self, error: BaseException) -> None:
        self.has_raised = _is_injected(error)
        self._profile.raises |= self.has_raised

    def find_counter(
        self, snapshot: Snapshot, attempt: Callable[[Callable[[], Any]], Any], call: Callable[[int], None]
    ) -> None:
        """From now on, leave alone the counter that decides when the step raises its OOM, if there is one.

        `attempt` rolls back and runs a function, and `call` runs the step on so many rows.
        """
        if self.counters or not (counters := counters_in(snapshot)):
            return
        rows, calls, (noted, _) = self.calls[-1], len(self.calls), snapshot.plain_changes()

        def raises() -> bool | None:
            """None for any other error, which shows nothing."""
            try:
                call(rows)
            except Exception as error:
                return None if classify(error) is None else _is_injected(error)
            return False

        def gets_past(name: str, counter: Change) -> bool:
            self.counters = {name}
            counter.write(counter.new)
            results = (attempt(raises) for _ in range(_MAX_INJECTED))
            return next((result for result in results if not result), None) is False

        found = None
        with suppress(torch.OutOfMemoryError):  # The rollback may find no room.
            if attempt(raises):
                found = next((name for name, one in counters.items() if gets_past(name, one)), None)
            self.counters = set()
            attempt(lambda: None)
        self.counters = {found} if found else set()
        del self.calls[calls:]  # These calls were none of the user's business.
        for change in [*noted, *([counters[found]] if found else [])]:
            change.write(change.new)

    def caveats(self) -> list[Caveat]:
        return [
            Caveat(
                "injection_state_left",
                f"`{name}` seems to note or provoke OOMs for a test, so it has seen every call of the step.",
                "If it is a result, change it outside the step.",
            )
            for name in (sorted(self._sizes | self.counters) if len(self.calls) > 1 else ())
        ]

    def _are_sizes(self, items: Sequence[Any]) -> bool:
        """Whether each item has the rows of a later call than the item before it."""
        calls = iter(self.calls)
        if not self._profile.raises and not all(isinstance(item, int | torch.Size) for item in items):
            return False  # A record such as `{"correct": 3, "total": 8}` is more likely a result.
        sizes = [next((rows for rows in calls if rows in _integers_in(item)), None) for item in items]
        # Its other numbers, such as the batch's index, are the same for each call. A count of hits is not.
        records = (pair for pair in zip(items, sizes, strict=True) if not isinstance(pair[0], torch.Size))
        others = {one for item, rows in records for one in enumerate(_integers_in(item)) if one[1] != rows}
        return None not in sizes and len(others) == len(dict(others))


def counters_in(snapshot: Snapshot) -> dict[str, Change]:
    _, changes = snapshot.plain_changes()
    return {change.place.name: change for change in islice(filter(_is_counter, changes), _MAX_COUNTERS)}


def _is_counter(change: Change) -> bool:
    """Whether a step could tell its nth call by it."""
    values = change.new.values() if change.kind == "entries" else change.new
    values = values if isinstance(values, list) or change.kind == "entries" else [values]
    return change.kind != "written" and all(type(one) in PLAIN_TYPES - {float} for one in values)


def _is_injected(error: BaseException) -> bool:
    """Whether this OOM came from a `raise` in the user's code, or an allocation that is meant to fail."""
    if (figures(error).asked or 0) >= _BEYOND_ANY_DEVICE:
        return True
    frame = error.__traceback__
    while frame is not None and frame.tb_next is not None:
        frame = frame.tb_next
    if frame is None or not is_users((code := frame.tb_frame.f_code).co_filename):
        return False
    return dis.opname[code.co_code[frame.tb_lasti]] == "RAISE_VARARGS"


def _is_result(change: Change) -> bool:
    if change.kind == "appended":
        return any(item is not None for item in change.new)
    if change.kind == "entries":
        return any(not _counts_calls(change.old.get(key, 0), new) for key, new in change.new.items())
    if change.kind == "written":  # BatchNorm's statistics are no result.
        return not str(change.place.key).startswith(("running_", "num_batches_tracked"))
    return not _counts_calls(change.old, change.new)


def _counts_calls(old: Any, new: Any) -> bool:
    is_step = type(new) is int and new == (old if type(old) is int else 0) + 1
    return is_step or isinstance(new, bool | str | None)


def _integers_in(item: Any) -> list[int]:
    """Those of a size, a shape, or a record such as `(batch_idx, len(batch))`."""
    values = (
        item.values() if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else [item]
    )
    is_record = all(type(one) in PLAIN_TYPES - {float} for one in values)
    return [one for one in values if type(one) is int] if is_record else []
