"""A batch that is run for its outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from oomguard.batches import CannotSplit, join, named_values, tensors
from oomguard.check.carried import CarriedState
from oomguard.check.checker import may_refuse
from oomguard.check.findings import ON_ANOTHER_RANK
from oomguard.check.order import ROWS_ARE_ORDERED
from oomguard.check.output_check import (
    EvaluatedStep,
    OutputCheck,
    OutputFindings,
    note_on_difference,
    note_on_obstacle,
    without_indices,
)
from oomguard.check.trace import ScalarTrace
from oomguard.check.whole_values import Part
from oomguard.errors import CannotRecover, Restart
from oomguard.introspection.compiled import uncompiled
from oomguard.loss.labels import UnevenPadding
from oomguard.memory.recognise import figures, is_oom
from oomguard.remedies import Plan
from oomguard.reporting.journal import MAX_CAVEATS
from oomguard.rollback.transaction import Snapshot
from oomguard.step.batch_run import Work
from oomguard.step.interface import Outcome
from oomguard.step.offloaded_outputs import OffloadedOutputs, bytes_of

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


class Evaluation(Work):
    training = False

    # Of the current attempt: the bytes of output that it holds on a device, and whether it is joining them.
    _output_bytes = 0
    _is_joining = False
    _offloaded: OffloadedOutputs | None = None
    _numbers: Mapping[str, float] | None = None
    _check: OutputCheck | None = None
    _checked_cut: int | None = None  # The number of parts for which this batch has asked for a check.

    def attempt(self, plan: Plan) -> Outcome:
        self._output_bytes, self._is_joining = 0, False
        if self._offloaded is None and self.profile.batches_to_park:
            self._offloaded = OffloadedOutputs()
        try:
            return super().attempt(plan)
        except Restart:
            self._restore_numbers()
            raise

    def avoid_own_error(self, error: Exception) -> bool:
        if super().avoid_own_error(error):
            return True
        if not is_oom(error) or self.context.ranks.in_lockstep:
            return False
        outputs_took_the_room = self._is_joining or self._output_bytes >= (figures(error).asked or math.inf)
        return outputs_took_the_room and self.make_room()

    def make_room(self) -> bool:
        if self._offloaded is not None or not self.context.ranks.any(self._output_bytes > 0):
            return False
        self._offloaded = OffloadedOutputs()
        return True

    def finish(self) -> None:
        if self._offloaded is not None:
            self.profile.batches_to_park = (self.profile.batches_to_park or _OFFLOADED_BATCHES) - 1
        super().finish()

    def _rewind(self) -> Snapshot:
        snapshot = super()._rewind()
        if len(self._plan.sizes) > 1:
            attributes = vars(self.context.model_index.model).items()
            self._numbers = {name: value for name, value in attributes if type(value) in (int, float)}
        return snapshot

    def _restore_numbers(self) -> None:
        """Those on the model see a failed attempt, but no pass of a check, since they often count hits."""
        if self._numbers and not self._slot.was_shared:
            vars(self.context.model_index.model).update(self._numbers)

    def _run_whole(self) -> Outcome:
        return Outcome(self._forward(self._whole()), [self.batch.rows or 1])

    def _run_parts(self) -> Outcome:
        first, second, *others = self._spans()
        parts = [self._run_part(partial(self._forward_rows, *first), first[1])]
        self._require_check(parts[0])
        parts.append(self._run_part(partial(self._run_second, second, first[1]), second[1] - second[0]))
        parts += [self._run_part(partial(self._forward_rows, a, b), b - a) for a, b in others]
        self._is_joining = True
        whole_values = self._whole_values(parts)
        outputs = [part.output for part in parts]
        joined = (
            self._join(outputs, whole_values)
            if self.step.join is None
            else self.step.join(outputs, whole_values, self._join)
        )
        output = joined if self._offloaded is None else self._bring_back(joined, self._offloaded)
        return Outcome(output, self._sizes(), whole_values=whole_values)

    def _run_part(self, forward: Callable[[], Any], rows: int) -> Part:
        """Of its values, only the numbers are kept, since the others may be on their way to the host."""
        part = self._traced(forward, rows)
        numbers = part.numbers()
        part.values = {name: numbers.get(name) for name in part.values}
        part.output = self._keep(part.output)
        return part

    def _traced(self, forward: Callable[[], Any], rows: int) -> Part:
        with ExitStack() as stack:
            trace = ScalarTrace() if self.profile.outputs.has_numbers else None
            if trace is not None:
                stack.enter_context(uncompiled())
                stack.enter_context(trace)
            output = forward()
        return Part(rows, output, {**self._named(output), **self.step.logged()}, trace)

    def _named(self, output: Any) -> dict[str, Any]:
        return named_values(output if self.step.show is None else self.step.show(output))

    def _whole_values(self, parts: Sequence[Part]) -> dict[str, float]:
        found = self.profile.outputs.whole_values.of(parts, self._scalars)
        for name in (name for name, value in found.items() if value is None):
            self._note_once(
                name, note_on_obstacle([name], "the rows that it compared did not show how that adds up")
            )
        return {name: value for name, value in found.items() if value is not None}

    def _bring_back(self, joined: Any, offloaded: OffloadedOutputs) -> Any:
        output, left = offloaded.bring_back(joined)
        if left and self.context.ranks.count > 1:  # NCCL would fail to gather it, on this rank alone.
            raise CannotRecover(f"The joined {left[0]} does not fit on the device. Use a smaller batch.")
        if left:
            self.context.journal.outputs_left_on_host(left)
        return output

    def _keep(self, output: Any) -> Any:
        if self._offloaded is not None:
            return self._offloaded.offload(output)
        if self.device.type != "cpu":
            self._output_bytes += bytes_of([tensor for tensor in tensors(output) if not tensor.is_cpu])
        return output

    def _run_second(self, span: tuple[int, int], rows_before: int) -> Any:
        """The first time, watch whether it goes on from the state of the part before."""
        if self.profile.state_is_checked:
            return self._forward_rows(*span)
        assert self._snapshot is not None
        watch = CarriedState(self._snapshot.attributes, rows_before)
        with watch.watching():
            output = self._forward_rows(*span)
        findings, found = self.profile.findings, watch.found(span[1] - span[0])
        findings.carries(found)
        is_coupled = self.context.ranks.any(bool(found))
        self.profile.state_is_checked = True
        if is_coupled:
            findings.differs(ON_ANOTHER_RANK["differs"].reason)
            raise Restart  # That may call for another remedy.
        return output

    def _require_check(self, first: Part) -> None:
        parts, ranks = len(self._plan.sizes), self.context.ranks
        cut = (self.batch.rows, parts) if self.profile.findings.rows_are_ordered else None
        if (known := self.profile.outputs.uneven_padding) is not None:
            self.profile.outputs.uneven_padding = UnevenPadding(self.batch.tensors(), known).so_far()
        if self._checked_cut == parts:
            self.profile.outputs.note_situation(first, cut)
            return
        self._checked_cut = parts
        if ranks.any(self.profile.outputs.check_is_due(first, cut)):
            self._check = OutputCheck(self.profile.outputs, self.context, first)
            raise Restart

    def _is_checking(self) -> bool:
        return self._check is not None

    def _check_failed(self, error: Exception) -> None:
        assert self._check is not None
        self._check.failed(error)

    def _run_check(self) -> None:
        def run(data: Any, rows: int) -> Part:
            part = self._traced(partial(self._forward, self._copy_of(data)), rows)
            self._restore_numbers()
            return part

        def joined(parts: Sequence[Part]) -> dict[str, Any]:
            outputs, sizes = [part.output for part in parts], [part.rows for part in parts]
            plain = partial(join, sizes=sizes, batch_dim=self.context.options.batch_dim)
            return self._named(
                plain(outputs) if self.step.join is None else self.step.join(outputs, {}, plain)
            )

        check = self._check
        assert check is not None and self._snapshot is not None
        check.run(EvaluatedStep(self.context, self.batch, self._snapshot, self.device, run, joined))
        self._check = None
        self._conclude(check)

    def _conclude(self, check: OutputCheck) -> None:
        findings, cut = self.profile.findings, (self.batch.rows or 1, len(self._plan.sizes))
        findings.rows_are_ordered |= check.loss_follows_order
        is_doubtful = check.differences or check.obstacle
        if findings.rows_are_ordered and is_doubtful and may_refuse(self.context, cut):
            findings.refuse(cut, ROWS_ARE_ORDERED)
            return
        if self._may_be_time_major():
            if check.arrays_differ:
                self.profile.outputs = OutputFindings()  # The next batch is refused too.
                raise CannotSplit(_TIME_MAJOR)
            if check.obstacle and not self.profile.outputs.has_compared:
                self.context.journal.note(_ROWS_UNCHECKED.format(check.obstacle))
        if check.obstacle and check.numbers and not self.profile.outputs.has_compared:
            self.context.journal.note(note_on_obstacle(check.numbers, check.obstacle))
        self.profile.outputs.has_compared |= check.obstacle is None
        for name, difference in check.differences.items():
            self._note_once(name, note_on_difference(name, difference))

    def _note_once(self, name: str, note: str) -> None:
        """A list has a name for each item, and gets one note for them all."""
        named, field = self.profile.outputs.named, without_indices(name)
        if field not in named and len(named) < MAX_CAVEATS:
            named.add(field)
            self.context.journal.note(note)

    def _may_be_time_major(self) -> bool:
        """Many such models transpose their input themselves, so only a check can tell."""
        options, modules = self.context.options, self.context.model_index.modules
        if options.batch_dim != 0 or options.split or self._batch_norms_in_use():
            return False
        return any(vars(module).get("batch_first") is False for module in modules)
