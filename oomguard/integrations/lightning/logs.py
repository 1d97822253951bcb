"""Hold back `self.log` until a batch has succeeded, then log once with the whole batch's values."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oomguard.batches import weighted_mean
from oomguard.integrations.lightning.internals.steps import step_value, with_step_value
from oomguard.memory.readback import Scalars
from oomguard.patching import patched
from oomguard.step.interface import Outcome


class _Call(NamedTuple):
    hook: str
    name: str
    # A scalar, or a torchmetrics object with the value that it had for this step.
    value: Any
    step_value: Any
    options: dict[str, Any]


class _Logged(NamedTuple):
    micro_batch: int
    call: _Call


class HeldLogs:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        # One list for each call of the step. Those of the attempt that succeeded come last.
        self._passes: list[list[_Call]] = []
        self._last_synced: list[_Call] | None = None
        self._synced_vary = False
        self._scalars = Scalars()

    def begin_batch(self) -> None:
        self._passes, self._scalars = [], Scalars()

    def call_step(self, results: Any, step: Callable[[Any], Any], micro_batch: Any) -> Any:
        """Return `step(micro_batch)`, and keep what it logs from reaching Lightning's `results`."""
        self._passes.append([])
        with nullcontext() if results is None else patched(results, "log", self._hold):
            output = step(micro_batch)
        if len(self._passes) > 1:  # The batch may be split. Its values then arrive with this part's loss.
            self._scalars.prefetch(call.step_value for calls in self._passes[-2:] for call in calls)
        return output

    def latest(self) -> dict[str, Tensor]:
        """What the last call of the step has logged, except metrics and extremes, which need no check."""
        counts = Counter(call.name for call in self._passes[-1])
        calls = (
            call for call in self._passes[-1] if counts[call.name] == 1 and _how(call) in ("mean", "sum")
        )
        return {_label(call): call.value for call in calls if isinstance(call.value, Tensor)}

    def release(self, results: Any, outcome: Outcome) -> None:
        passes, self._passes = self._passes[-len(outcome.sizes) :], []
        calls = passes[0] if len(passes) == 1 else [self._combine(c, outcome) for c in _matched(passes)]
        synced = [call for call in calls if call.options["sync_dist"]]
        if self._last_synced is not None and (synced or self._last_synced):
            self._synced_vary |= [call.name for call in synced] != [call.name for call in self._last_synced]
        self._last_synced = synced
        for call in calls:
            _log(results, call)

    def stand_in(self, results: Any) -> bool:
        """For a skipped batch, repeat the last one's synced logs, for which the other ranks are waiting."""
        if self._last_synced is None or self._synced_vary:
            return False
        for call in self._last_synced:
            _log(results, call._replace(options=call.options | {"batch_size": 0}))
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _hold(self, hook: str, name: str, value: Any, **options: Any) -> None:
        own = value if isinstance(value, Tensor) else step_value(value)
        self._passes[-1].append(
            _Call(hook, name, value, own.detach() if isinstance(own, Tensor) else own, options)
        )

    def _combine(self, logged: Sequence[_Logged], outcome: Outcome) -> _Call:
        last = logged[-1].call
        options = last.options | {"batch_size": _batch_size(logged, outcome.sizes)}
        if not all(isinstance(entry.call.step_value, Tensor) for entry in logged):
            return last._replace(options=options)
        value = self._reduce(logged, outcome)
        whole = value if isinstance(last.value, Tensor) else last.value
        return _Call(last.hook, last.name, whole, value, options)

    def _reduce(self, logged: Sequence[_Logged], outcome: Outcome) -> Tensor:
        last = logged[-1].call
        if _label(last) in outcome.whole_values:
            return torch.full_like(last.step_value, outcome.whole_values[_label(last)])
        numbers = self._scalars.read_all([entry.call.step_value for entry in logged])
        if _is_the_loss(numbers, outcome):
            return torch.full_like(last.step_value, outcome.loss)
        logged = self._without_empty_micro_batches(logged, numbers, outcome)
        values = [entry.call.step_value for entry in logged]
        if (how := _how(last)) in ("sum", "min", "max"):
            reduced: Tensor = getattr(torch.stack(values), how)()
            return reduced
        wide = torch.float32 if values[0].is_mps else torch.float64  # MPS has no float64.
        values = [value if value.is_floating_point() else value.to(wide) for value in values]
        mean: Tensor = weighted_mean(values, [outcome.sizes[entry.micro_batch] for entry in logged])
        return mean

    def _without_empty_micro_batches(
        self, logged: Sequence[_Logged], numbers: Sequence[Any], outcome: Outcome
    ) -> Sequence[_Logged]:
        """A mean over a part with no targets is NaN, where the whole batch's would not be."""
        kept = [entry for entry, number in zip(logged, numbers, strict=True) if not _has_nan(number)]
        if not kept or len(kept) == len(logged):
            return logged
        dropped = {entry.micro_batch for entry in logged} - {entry.micro_batch for entry in kept}
        if not outcome.counted or any(outcome.counted[index] for index in dropped):
            self._note(
                f"{logged[0].call.name!r} was NaN for some micro-batches, as a mean over no targets is. The "
                "logged value leaves them out."
            )
        return kept


def _label(call: _Call) -> str:
    return f"the logged {call.name!r}"


def _how(call: _Call) -> str:
    return str(getattr(call.options["reduce_fx"], "__name__", call.options["reduce_fx"])).lower()


def _log(results: Any, call: _Call) -> None:
    if isinstance(call.value, Tensor):
        results.log(call.hook, call.name, call.value, **call.options)
    else:
        with with_step_value(call.value, call.step_value):
            results.log(call.hook, call.name, call.value, **call.options)


def _matched(passes: Sequence[Sequence[_Call]]) -> list[list[_Logged]]:
    """The parts' calls, grouped by name, and by turn where a step logs one name twice."""
    groups: dict[tuple[str, int], list[_Logged]] = {}
    for index, calls in enumerate(passes):
        turns: Counter[str] = Counter()
        for call in calls:
            turns[call.name] += 1
            groups.setdefault((call.name, turns[call.name]), []).append(_Logged(index, call))
    return list(groups.values())


def _has_nan(number: Any) -> bool:
    return bool(number.isnan().any()) if isinstance(number, Tensor) else math.isnan(number)


def _is_the_loss(numbers: Sequence[Any], outcome: Outcome) -> bool:
    if len(numbers) != len(outcome.part_losses) or outcome.output is None:
        return False
    if not all(isinstance(number, float) for number in numbers):
        return False
    # `loss.item()` is logged in float32.
    pairs = zip(numbers, outcome.part_losses, strict=True)
    return all(math.isclose(a, b, rel_tol=2e-7) or (math.isnan(a) and math.isnan(b)) for a, b in pairs)


def _batch_size(logged: Sequence[_Logged], sizes: Sequence[int]) -> int | None:
    """The sum, where the step took `batch_size` from its part. A fixed number stays as it is."""
    given = [entry.call.options["batch_size"] for entry in logged]
    if given[0] is None:
        return None
    if len({int(size) for size in given}) > 1:
        return int(sum(given))
    rows = {sizes[entry.micro_batch] for entry in logged}
    is_per_micro_batch = len(rows) == 1 and given[0] % min(rows) == 0 and given[0] != sum(sizes)
    return int(sum(given) if is_per_micro_batch else given[0])
