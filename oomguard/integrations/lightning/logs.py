"""`self.log` calls are held back until a batch has succeeded, and then made once for the whole batch."""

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
    """This holds the arguments of one `self.log` call."""

    hook: str
    name: str
    # A scalar, or a torchmetrics object with the value that it had for this step.
    value: Any
    step_value: Any
    options: dict[str, Any]
    micro_batch: int = 0  # The index of the micro-batch that made the call.


class HeldLogs:
    """This class collects one step method's `self.log` calls, and combines those of its micro-batches."""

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
        if (
            len(self._passes) > 1
        ):  # The batch may be split, so copy the values to the host along with the loss.
            self._scalars.prefetch(call.step_value for calls in self._passes[-2:] for call in calls)
        return output

    def latest(self) -> dict[str, Tensor]:
        """Return what the step last logged, except metrics, minima and maxima, which need no check."""
        counts = Counter(call.name for call in self._passes[-1])
        calls = (
            call
            for call in self._passes[-1]
            if counts[call.name] == 1 and _reduction(call) in ("mean", "sum")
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

    def repeat_synced(self, results: Any) -> bool:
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

    def _combine(self, logged: Sequence[_Call], outcome: Outcome) -> _Call:
        last = logged[-1]
        options = last.options | {"batch_size": _batch_size(logged, outcome.sizes)}
        if not all(isinstance(call.step_value, Tensor) for call in logged):
            return last._replace(options=options)
        value = self._reduce(logged, outcome)
        whole = value if isinstance(last.value, Tensor) else last.value
        return _Call(last.hook, last.name, whole, value, options)

    def _reduce(self, logged: Sequence[_Call], outcome: Outcome) -> Tensor:
        last = logged[-1]
        if _label(last) in outcome.whole_values:
            return torch.full_like(last.step_value, outcome.whole_values[_label(last)])
        numbers = self._scalars.read_all([call.step_value for call in logged])
        if _is_the_loss(numbers, outcome):
            return torch.full_like(last.step_value, outcome.loss)
        logged = self._without_empty_micro_batches(logged, numbers, outcome)
        values = [call.step_value for call in logged]
        if (how := _reduction(last)) in ("sum", "min", "max"):
            reduced: Tensor = getattr(torch.stack(values), how)()
            return reduced
        wide = torch.float32 if values[0].is_mps else torch.float64  # MPS has no float64.
        values = [value if value.is_floating_point() else value.to(wide) for value in values]
        mean: Tensor = weighted_mean(values, [outcome.sizes[call.micro_batch] for call in logged])
        return mean

    def _without_empty_micro_batches(
        self, logged: Sequence[_Call], numbers: Sequence[Any], outcome: Outcome
    ) -> Sequence[_Call]:
        """A mean over a micro-batch with no targets is NaN, where the whole batch's would not be."""
        kept = [call for call, number in zip(logged, numbers, strict=True) if not _has_nan(number)]
        if not kept or len(kept) == len(logged):
            return logged
        dropped = {call.micro_batch for call in logged} - {call.micro_batch for call in kept}
        if not outcome.counted or any(outcome.counted[index] for index in dropped):
            self._note(
                f"{logged[0].name!r} was NaN for some micro-batches, as a mean over no targets is. The "
                "logged value leaves them out."
            )
        return kept


def _label(call: _Call) -> str:
    return f"the logged {call.name!r}"


def _reduction(call: _Call) -> str:
    return str(getattr(call.options["reduce_fx"], "__name__", call.options["reduce_fx"])).lower()


def _log(results: Any, call: _Call) -> None:
    if isinstance(call.value, Tensor):
        results.log(call.hook, call.name, call.value, **call.options)
    else:
        with with_step_value(call.value, call.step_value):
            results.log(call.hook, call.name, call.value, **call.options)


def _matched(passes: Sequence[Sequence[_Call]]) -> list[list[_Call]]:
    """Group the micro-batches' calls by name, and by their order where a step logs one name twice."""
    groups: dict[tuple[str, int], list[_Call]] = {}
    for index, calls in enumerate(passes):
        turns: Counter[str] = Counter()
        for call in calls:
            turns[call.name] += 1
            groups.setdefault((call.name, turns[call.name]), []).append(call._replace(micro_batch=index))
    return list(groups.values())


def _has_nan(number: Any) -> bool:
    return bool(number.isnan().any()) if isinstance(number, Tensor) else math.isnan(number)


def _is_the_loss(numbers: Sequence[Any], outcome: Outcome) -> bool:
    if len(numbers) != len(outcome.micro_batch_losses) or outcome.output is None:
        return False
    if not all(isinstance(number, float) for number in numbers):
        return False
    # `loss.item()` is logged in float32.
    pairs = zip(numbers, outcome.micro_batch_losses, strict=True)
    return all(math.isclose(a, b, rel_tol=2e-7) or (math.isnan(a) and math.isnan(b)) for a, b in pairs)


def _batch_size(logged: Sequence[_Call], sizes: Sequence[int]) -> int | None:
    """Add up a `batch_size` that the step took from its micro-batch. A fixed number stays as it is."""
    given = [call.options["batch_size"] for call in logged]
    if given[0] is None:
        return None
    if len({int(size) for size in given}) > 1:
        return int(sum(given))
    rows = {sizes[call.micro_batch] for call in logged}
    is_per_micro_batch = len(rows) == 1 and given[0] % min(rows) == 0 and given[0] != sum(sizes)
    return int(sum(given) if is_per_micro_batch else given[0])
