"""A batch that is run for its outputs."""

from __future__ import annotations

import math
from typing import Any

import torch

from oomguard.batches import CannotSplit, join, tensors
from oomguard.errors import CannotRecover, Restart
from oomguard.introspection.compiled import uncompiled
from oomguard.memory.recognise import figures, is_oom
from oomguard.remedies import Plan
from oomguard.step.loss.carried import CarriedState
from oomguard.step.loss.comparison import distance, samples_of, tolerance_for
from oomguard.step.loss.draws import ConstantDraws
from oomguard.step.offloaded_outputs import OffloadedOutputs, bytes_of
from oomguard.step.work import Outcome, Work

# Batches for which outputs are collected on the host, once that has made one fit.
_OFFLOADED_BATCHES = 32
_ROWS_UNCHECKED = (
    "The guard could not check that the first dimension of an evaluation batch holds the samples, since two "
    "of its smallest parts did not fit together. If that dimension is time, set `batch_dim=1`."
)


class Evaluation(Work):
    training = False

    # Of the current attempt: the bytes of output that it holds on a device, and what it is doing.
    _output_bytes = 0
    _is_joining = False
    _is_checking = False
    _offloaded: OffloadedOutputs | None = None

    def attempt(self, plan: Plan) -> Outcome:
        self._output_bytes, self._is_joining, self._is_checking = 0, False, False
        if self._offloaded is None and self.habits.batches_to_park:
            self._offloaded = OffloadedOutputs()
        return super().attempt(plan)

    def avoid_own_error(self, error: Exception) -> bool:
        if super().avoid_own_error(error):
            return True
        if self._is_checking and is_oom(error) and self.setting.options.min_micro_batch_size > 1:
            self.habits.rows_are_samples = True
            self.setting.journal.note(_ROWS_UNCHECKED)
            return True
        if not is_oom(error) or self.setting.ranks.in_lockstep:
            return False
        outputs_took_the_room = self._is_joining or self._output_bytes >= (figures(error).asked or math.inf)
        return outputs_took_the_room and self.make_room()

    def make_room(self) -> bool:
        if self._offloaded is not None or not self.setting.ranks.any(self._output_bytes > 0):
            return False
        self._offloaded = OffloadedOutputs()
        return True

    def finish(self) -> None:
        if self._offloaded is not None:
            self.habits.batches_to_park = (self.habits.batches_to_park or _OFFLOADED_BATCHES) - 1
        super().finish()

    def _run_whole(self) -> Outcome:
        return Outcome(self._forward(self._whole()), [self.batch.rows or 1])

    def _run_parts(self) -> Outcome:
        if self._may_be_time_major():
            self._check_rows_are_samples()
        first, second, *others = self._spans()
        outputs = [self._keep(self._forward_rows(*first)), self._keep(self._run_second(second, first[1]))]
        outputs += [self._keep(self._forward_rows(*span)) for span in others]
        self._is_joining = True
        joined = self._join(outputs)
        return Outcome(
            joined if self._offloaded is None else self._bring_back(joined, self._offloaded), self._sizes()
        )

    def _bring_back(self, joined: Any, offloaded: OffloadedOutputs) -> Any:
        output, left = offloaded.bring_back(joined)
        if left and self.setting.ranks.count > 1:  # NCCL would fail to gather it, on this rank alone.
            raise CannotRecover(f"The joined {left[0]} does not fit on the device. Use a smaller batch.")
        if left:
            self.setting.journal.outputs_left_on_host(left)
        return output

    def _keep(self, output: Any) -> Any:
        if self._offloaded is not None:
            return self._offloaded.offload(output)
        if self.device.type != "cpu":
            self._output_bytes += bytes_of([tensor for tensor in tensors(output) if not tensor.is_cpu])
        return output

    def _run_second(self, span: tuple[int, int], rows_before: int) -> Any:
        """The first time, watch whether it goes on from the state of the part before."""
        if self.habits.state_is_checked:
            return self._forward_rows(*span)
        assert self._snapshot is not None
        watch = CarriedState(self._snapshot.attributes, rows_before)
        with watch.watching():
            output = self._forward_rows(*span)
        weigher, found = self.habits.weigher, watch.found(span[1] - span[0])
        weigher.carries(found)
        is_coupled = self.setting.ranks.any(bool(found))
        self.habits.state_is_checked = True
        if is_coupled:
            weigher.coupling = weigher.coupling or "it does so on another rank."
            raise Restart  # That may call for another remedy.
        return output

    def _may_be_time_major(self) -> bool:
        if self.habits.rows_are_samples or self.setting.options.batch_dim != 0 or self.setting.options.split:
            return False
        if any(vars(module).get("batch_first") is False for module in self.setting.inventory.modules):
            return self.setting.inventory.training_batch_norm() is None
        self.habits.rows_are_samples = True
        return False

    def _check_rows_are_samples(self) -> None:
        """Many such models transpose their input themselves, so only a trial can tell."""
        size = self.setting.ranks.least(self._sizes()[0])
        least = self.setting.options.min_micro_batch_size
        stop = max(min(size, 4), 2 * least)
        self._is_checking = True
        with uncompiled(), ConstantDraws(0.5) as draws:
            whole = self._forward_rows(0, stop)
            pieces = [self._forward_rows(0, stop // 2), self._forward_rows(stop // 2, stop)]
        self._is_checking = False
        self.take_back()
        joined = join(pieces, [stop // 2, stop - stop // 2])
        tolerance = tolerance_for(draws, self.device).gradient
        if any(_distance(*pair) > tolerance for pair in zip(tensors(whole), tensors(joined), strict=False)):
            raise CannotSplit(
                "The rows of this batch affect each other's outputs, and the model has a layer with "
                "batch_first=False, so the first dimension may be time. Set `batch_dim=1`, or `split=`."
            )
        self.habits.rows_are_samples = True


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    if first.ndim == 0 or first.shape != second.shape or not first.is_floating_point():
        return 0.0  # Scalars are means over a part, and need not add up.
    return distance(samples_of([first.contiguous()]), samples_of([second.contiguous()]))
