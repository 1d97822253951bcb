"""The forward passes of a batch that is run for its outputs, whole or in micro-batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from oomguard.batches import CannotSplit, join, named_values, tensors, to_device
from oomguard.batches.leaves import Path, field_name
from oomguard.batches.tree import build, leaves, tree_of
from oomguard.check.cuts import ROWS_ARE_ORDERED, may_refuse
from oomguard.check.findings import ON_ANOTHER_RANK
from oomguard.check.output_check import EvaluatedStep, OutputCheck, OutputFindings, note_on_obstacle
from oomguard.check.trace import ScalarTrace
from oomguard.check.watchers import CarriedState
from oomguard.check.whole_values import StepCall
from oomguard.context import Again, Attempter, Span
from oomguard.errors import CannotRecover, Restart
from oomguard.introspection.operators import uncompiled
from oomguard.memory.readback import Scalars
from oomguard.memory.recognise import figures, is_oom
from oomguard.reporting.failure import Failure
from oomguard.step.batch_run import BatchRun
from oomguard.step.interface import Outcome


class OffloadedOutputs:
    """Moves each micro-batch's output to the host, and remembers where its fields were."""

    def __init__(self) -> None:
        self._devices: dict[Path, torch.device] = {}

    def offload(self, output: Any) -> Any:
        for path, leaf in leaves(tree_of(output)):
            if (tensor := next(tensors(leaf), None)) is not None:
                self._devices[path] = tensor.device
                self._devices.setdefault(_without_positions(path), tensor.device)
        return to_device(output, "cpu")

    def bring_back(self, joined: Any) -> tuple[Any, list[str]]:
        """Move each field back to its device, the smallest first. Also names those that do not fit."""
        tree = tree_of(joined)
        placed, left_on_host = {}, []
        for path, leaf in sorted(leaves(tree), key=lambda field: bytes_of(field[1])):
            device = self._devices.get(path) or self._devices.get(_without_positions(path))
            try:
                placed[id(leaf)] = leaf if device is None else to_device(leaf, device)
            except RuntimeError as error:
                if not is_oom(error):
                    raise
                left_on_host.append(field_name(path, root="output"))
        return build(tree, lambda leaf: placed.get(id(leaf), leaf)), left_on_host


def bytes_of(output: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(output))


def _without_positions(path: Path) -> Path:
    """Joining chains lists of samples, so the joined list has positions that no micro-batch's had."""
    return tuple(... if isinstance(key, int) else key for key in path)


# Batches for which outputs are collected on the host, once that has made one fit.
_OFFLOADED_BATCHES = 32
_ROWS_UNCHECKED = (
    "The guard could not check that the first dimension of an evaluation batch holds the samples, because "
    "{}. If that dimension is time, set `batch_dim=1`."
)
_TIME_MAJOR = (
    "The rows of this batch affect each other's outputs, and the model has a layer with batch_first=False, "
    "so the first dimension may be time. Set `batch_dim=1`, or `split=`."
)


class Evaluation:
    """The `Runner` of an evaluation batch. It joins the micro-batches' outputs as the whole batch's."""

    # Of the last attempt: the bytes of output that it held on a device, and whether it came to join them.
    _output_bytes = 0
    _is_joining = False
    _checked_cut: int | None = None  # The number of micro-batches for which this batch has asked for a check.

    def __init__(self, run: BatchRun) -> None:
        self.run = run
        self._offloaded = OffloadedOutputs() if run.profile.batches_to_offload else None

    def run_whole(self) -> Outcome:
        self._output_bytes, self._is_joining = 0, False
        return Outcome(self.run.call_on_whole(), [self.run.batch.rows or 1])

    def run_split(self) -> Outcome | Again:
        self._output_bytes, self._is_joining = 0, False
        run, restore_counters = self.run, self._saved_counters()
        if run.profile.outputs.postponed:
            run.profile.outputs.note_differences(run.context.journal)
            if run.plan.levels:
                return Again("the remedies that keep it whole were not enough, and need not stay on")
        try:
            calls = self._run_micro_batches(run.spans())
        except Restart:
            restore_counters()
            raise
        if isinstance(calls, Again):
            restore_counters()
            return calls
        self._is_joining, scalars = True, Scalars()
        whole_values = self._whole_values(calls, scalars)
        joined = self._join(calls, whole_values, partial(run.join, scalars=scalars))
        output = joined if self._offloaded is None else self._bring_back(joined, self._offloaded)
        return Outcome(output, run.sizes(), whole_values=whole_values)

    @contextmanager
    def checking(self) -> Iterator[None]:
        restore_counters = self._saved_counters()
        try:
            yield
        except Exception as error:
            if not is_oom(error):  # An OOM may be injected by such a counter, and would then come again.
                restore_counters()
            raise
        restore_counters()

    def release(self) -> None:
        pass

    def holds_the_memory(self, failure: Failure) -> bool:
        if not is_oom(failure.error) or self.run.context.ranks.in_lockstep:
            return False
        return self._is_joining or self._output_bytes >= (figures(failure.error).asked or math.inf)

    def make_room(self) -> bool:
        if self._offloaded is not None or not self.run.context.ranks.any(self._output_bytes > 0):
            return False
        self._offloaded = OffloadedOutputs()
        return True

    def finish(self, skipped: bool) -> None:
        profile = self.run.profile
        if self._offloaded is not None and not skipped:
            profile.batches_to_offload = (profile.batches_to_offload or _OFFLOADED_BATCHES) - 1
        self.run.context.ranks.finish(skipped)

    def abort(self) -> None:
        pass

    # Micro-batches.

    def _run_micro_batches(self, spans: Sequence[Span]) -> list[StepCall] | Again:
        run, calls = self.run, [self._run_micro_batch(spans[0])]
        if again := self._require_check(calls[0]):
            return again
        if not run.profile.outputs.state_is_checked:
            # Once, watch whether the second micro-batch goes on from a state that the first has left.
            watch = CarriedState(run.transaction.attributes, calls[0].rows)
            calls.append(self._run_micro_batch(spans[1], watch.watching))
            found = watch.found(calls[1].rows)
            run.profile.findings.note_carried_state(found)
            is_coupled = run.context.ranks.any(bool(found))
            run.profile.outputs.state_is_checked = True
            if is_coupled:
                run.profile.findings.mark_inexact(ON_ANOTHER_RANK["differs"].reason)
                return Again("the step carries a state from one call to the next")
        return calls + list(map(self._run_micro_batch, spans[len(calls) :]))

    def _run_micro_batch(
        self, span: Span, around: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> StepCall:
        """Keeps only the numbers in `call.values`, since the other values may be moved to the host."""
        with around():
            call = self._traced(partial(self.run.call_on_rows, *span), span[1] - span[0])
        numbers = call.numbers()
        call.values = {name: numbers.get(name) for name in call.values}
        if self._offloaded is not None:
            call.output = self._offloaded.offload(call.output)
        elif self.run.device.type != "cpu":
            self._output_bytes += bytes_of([tensor for tensor in tensors(call.output) if not tensor.is_cpu])
        return call

    def _traced(self, call_step: Callable[[], Any], rows: int) -> StepCall:
        trace = ScalarTrace() if self.run.profile.outputs.has_numbers else None
        with nullcontext() if trace is None else uncompiled(), trace or nullcontext():
            output = call_step()
        return StepCall(rows, output, {**self._named(output), **self.run.step.logged()}, trace)

    def _saved_counters(self) -> Callable[[], None]:
        """Returns a function that puts back the numbers on the model itself.

        Such counters keep a failed attempt's increments, as in training, but not those of a check.
        """
        slot, attributes = self.run.slot, vars(self.run.context.model_index.model)
        numbers = {name: value for name, value in attributes.items() if type(value) in (int, float)}
        return lambda: None if slot.was_shared else attributes.update(numbers)

    # Joining.

    def _named(self, output: Any) -> dict[str, Any]:
        return named_values(output if self.run.step.show is None else self.run.step.show(output))

    def _join(
        self, calls: Sequence[StepCall], whole_values: Mapping[str, float], usual: Callable[..., Any]
    ) -> Any:
        outputs, own = [call.output for call in calls], self.run.step.join
        return usual(outputs, whole_values=whole_values) if own is None else own(outputs, whole_values, usual)

    def _whole_values(self, calls: Sequence[StepCall], scalars: Scalars) -> dict[str, float]:
        outputs = self.run.profile.outputs
        found = outputs.whole_values.of(calls, scalars)
        for name in (name for name, value in found.items() if value is None):
            note = note_on_obstacle([name], "the rows that it compared did not show how that adds up")
            outputs.note_once(name, note, self.run.context.journal)
        return {name: value for name, value in found.items() if value is not None}

    def _bring_back(self, joined: Any, offloaded: OffloadedOutputs) -> Any:
        output, left = offloaded.bring_back(joined)
        if left and self.run.context.ranks.count > 1:  # NCCL would fail to gather it, on this rank alone.
            raise CannotRecover(f"The joined {left[0]} does not fit on the device. Use a smaller batch.")
        if left:
            self.run.context.journal.outputs_left_on_host(left)
        return output

    # The check.

    def _require_check(self, first: StepCall) -> Again | None:
        run, outputs, count = self.run, self.run.profile.outputs, len(self.run.plan.sizes)
        cut = (run.batch.rows, count) if run.profile.findings.rows_are_ordered else None
        outputs.note_padding_of(run.batch)
        if self._checked_cut == count:
            outputs.note_case(first, cut)
            return None
        self._checked_cut = count
        if not run.context.ranks.any(outputs.check_is_due(first, cut)):
            return None
        check = partial(self._check, list(first.numbers()), first.rows)
        return Again("its outputs must be checked first", check)

    def _check(self, numbers: list[str], rows: int, attempt: Attempter) -> None:
        run, context, profile = self.run, self.run.context, self.run.profile

        def call(data: Any, rows: int) -> StepCall:
            restore_counters = self._saved_counters()
            result = self._traced(partial(run.call_on_copy, data), rows)
            restore_counters()
            return result

        def joined(calls: Sequence[StepCall], spans: Sequence[Span]) -> dict[str, Any]:
            sizes, by_layout = [one.rows for one in calls], run.batch.joiner(spans)
            usual = partial(join, sizes=sizes, batch_dim=context.options.batch_dim, by_layout=by_layout)
            return self._named(self._join(calls, {}, usual))

        smallest = run.smallest_micro_batch()
        step = EvaluatedStep(context, run.batch, run.transaction, run.device, smallest, call, joined)
        verdict = OutputCheck(step, profile.outputs, numbers, rows).run(attempt)
        cut = (run.batch.rows or 1, len(run.plan.sizes))
        profile.findings.note_order(verdict.loss_follows_order)
        has_not_passed = verdict.differences or verdict.obstacle
        if profile.findings.rows_are_ordered and has_not_passed and may_refuse(context, cut):
            profile.findings.refuse(cut, ROWS_ARE_ORDERED)
            return
        if self._may_be_time_major():
            if verdict.arrays_differ:
                profile.outputs = OutputFindings()  # The next batch is refused too.
                raise CannotSplit(_TIME_MAJOR)
            if verdict.obstacle and not profile.outputs.has_compared:
                context.journal.note(_ROWS_UNCHECKED.format(verdict.obstacle))
        profile.outputs.record(verdict, numbers, context.journal)

    def _may_be_time_major(self) -> bool:
        """Many such models transpose their input themselves, so only a check can tell."""
        options, modules = self.run.context.options, self.run.context.model_index.modules
        if options.batch_dim != 0 or options.split or self.run.batch_norms_in_use():
            return False
        return any(vars(module).get("batch_first") is False for module in modules)
