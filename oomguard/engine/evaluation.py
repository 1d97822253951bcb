"""The forward passes of a batch that is run for its outputs, whole or in micro-batches."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import cached_property

from oomguard.batches import tensors
from oomguard.diagnostics.recognise import Failure, figures, is_oom
from oomguard.engine.context import Outcome
from oomguard.engine.micro_batches import MicroBatches
from oomguard.engine.runner import Runner
from oomguard.errors import RetryBatch
from oomguard.split.calls import LOGGED, OUTPUT, StepCall
from oomguard.tensors import total_bytes

# Batches for which outputs are collected on the host, once that has made one fit.
_OFFLOADED_BATCHES = 32


class Evaluation(Runner):
    """The `Runner` of an evaluation batch. It joins the micro-batches' outputs as the whole batch's."""

    # Of the last attempt: the bytes of output that it held on a device, and whether it came to join them.
    _output_bytes = 0
    _is_joining = False

    def run_whole(self) -> Outcome:
        self._output_bytes, self._is_joining = 0, False
        return Outcome(self.run.call_on_whole(), [self.run.batch.rows or 1])

    def run_split(self) -> Outcome:
        self._output_bytes, self._is_joining = 0, False
        run, parts, spans = self.run, self._parts, self.run.spans()
        parts.begin_pass()
        for span in spans:
            call = parts.forward(span, parts.needs_trace)
            if span is spans[0]:
                parts.require_check(call)
            parts.finish(call, span is spans[-1])
            self._hold_output(call)
        self._is_joining = True
        paging = self._context.offloader.paging  # It leaves the joined outputs on the GPU if they fit there.
        try:
            with paging("the joining of outputs", at_once=True) if self._offloads else nullcontext():
                joined = parts.join()
        except RetryBatch:
            self._is_joining = False
            raise
        return Outcome(joined[OUTPUT], run.sizes(), joined[LOGGED])

    def release(self) -> None:
        self._parts.release()

    def holds_the_memory(self, failure: Failure) -> bool:
        if not (is_oom(failure.error) and self._context.ranks.decides_alone):
            return False
        return self._is_joining or self._output_bytes >= (figures(failure.error).asked or math.inf)

    def offload(self) -> bool:
        if self._offloads or not self._context.ranks.any(self._output_bytes > 0):
            return False
        self._offloads = True
        return True

    def finish(self, skipped: bool) -> None:
        if self._offloads and not skipped:
            self._keep_offloading(_OFFLOADED_BATCHES)
        self._context.ranks.finish(skipped)

    # Micro-batches.

    @cached_property
    def _parts(self) -> MicroBatches:
        return MicroBatches(self._context, self.run)

    def _hold_output(self, call: StepCall) -> None:
        if self.run.device.type == "cuda":
            held = [one for one in tensors(call.values[OUTPUT]) if one.is_cuda]
            if self._offloads:
                self._context.offloader.move(held, skip_scan=True)
            else:
                self._output_bytes += total_bytes(held)
