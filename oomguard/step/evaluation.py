"""The forward passes of a batch that is run for its outputs, whole or in micro-batches."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch

from oomguard.batches import tensors, to_device
from oomguard.batches.leaves import Path, field_name
from oomguard.batches.tree import build, leaves, tree_of
from oomguard.context import Again
from oomguard.errors import CannotRecover
from oomguard.memory.recognise import figures, is_oom
from oomguard.reporting.failure import Failure
from oomguard.split.calls import LOGGED, OUTPUT, Call
from oomguard.step.batch_run import BatchRun
from oomguard.step.interface import Outcome
from oomguard.step.micro_batches import MicroBatches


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


class Evaluation:
    """The `Runner` of an evaluation batch. It joins the micro-batches' outputs as the whole batch's."""

    # Of the last attempt: the bytes of output that it held on a device, and whether it came to join them.
    _output_bytes = 0
    _is_joining = False

    def __init__(self, run: BatchRun) -> None:
        self.run = run
        self._offloaded = OffloadedOutputs() if run.profile.batches_to_offload else None

    def run_whole(self) -> Outcome:
        self._output_bytes, self._is_joining = 0, False
        return Outcome(self.run.call_on_whole(), [self.run.batch.rows or 1])

    def run_split(self) -> Outcome | Again:
        self._output_bytes, self._is_joining = 0, False
        run, parts, spans = self.run, self._parts, self.run.spans()
        parts.begin_pass()
        for span in spans:
            call = parts.forward(span, parts.needs_trace)
            if span is spans[0] and (again := parts.require_check(call)):
                return again
            parts.finish(call, span is spans[-1])
            self._hold_output(call)
        self._is_joining = True
        if isinstance(joined := parts.join(), Again):
            self._is_joining = False
            return joined
        output = (
            joined[OUTPUT] if self._offloaded is None else self._bring_back(joined[OUTPUT], self._offloaded)
        )
        return Outcome(output, run.sizes(), joined[LOGGED])

    def checking(self) -> AbstractContextManager[object]:
        return nullcontext()

    def release(self) -> None:
        self._parts.release()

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

    @cached_property
    def _parts(self) -> MicroBatches:
        return MicroBatches(self.run)

    def _hold_output(self, call: Call) -> None:
        if self._offloaded is not None:
            call.values[OUTPUT] = self._offloaded.offload(call.values[OUTPUT])
        elif self.run.device.type != "cpu":
            self._output_bytes += bytes_of([one for one in tensors(call.values[OUTPUT]) if not one.is_cpu])

    def _bring_back(self, joined: Any, offloaded: OffloadedOutputs) -> Any:
        output, left = offloaded.bring_back(joined)
        if left and self.run.context.ranks.count > 1:  # NCCL would fail to gather it, on this rank alone.
            raise CannotRecover(f"The joined {left[0]} does not fit on the device. Use a smaller batch.")
        if left:
            self.run.context.journal.outputs_left_on_host(left)
        return output
