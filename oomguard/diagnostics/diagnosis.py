"""Explains a stop: what holds the device's memory, why it ran out, and what to change."""

from __future__ import annotations

import gc
import os
import traceback
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.diagnostics.device import expandable_segments, in_pool, in_use, known_room
from oomguard.diagnostics.failure import TORCH_AND_GUARD, name_of_code
from oomguard.diagnostics.figures import Figures, figures
from oomguard.diagnostics.host_limits import HOST_IS_FULL
from oomguard.diagnostics.leaks import LeakWatch, SizeEstimator, advice_for, measure_variables, storages
from oomguard.diagnostics.neighbours import neighbours
from oomguard.diagnostics.recognise import Kind, classify
from oomguard.errors import Cause, Diagnosis, describe_error
from oomguard.model_index import language_model_heads
from oomguard.objects import is_users
from oomguard.tensors import parameters_of
from oomguard.units import format_bytes

_CROWDING_SHARE = 0.2  # What a leak or another process must hold to be blamed for a size that never fitted.
_WORKING_SHARE = 0.1  # A model that leaves less than this much of its own size cannot run any sample.
_NAMED_SHARE = 0.1  # Of the memory in use. A variable that holds this much is named.
_NAMED_VARIABLES = 3
_ITEMS_OF_A_LEAK = 8  # A variable with fewer is not called a leak, unless it has been seen to grow.

# The copies of each parameter that torch's optimizers keep, and the options that each add one.
_STATE_COPIES = {
    **dict.fromkeys(("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "SparseAdam", "Adadelta", "Rprop"), 2),
    **dict.fromkeys(("RMSprop", "Adagrad", "ASGD"), 1),
}
_OPTIONS_WITH_A_COPY = ("amsgrad", "momentum", "centered")

Explanation = tuple[Cause, list[str]]


class Framework(NamedTuple):
    """Holds the advice that differs between frameworks."""

    run_call: str  # How the user's code reaches the guard's `run`.
    advice: Mapping[str, str] = {}  # For the user's own functions, by their names.


TRAINER = Framework("oomguard.Guard(model).run")
LIGHTNING = Framework(
    "OOMGuard.of(pl_module).run",
    {
        "training_step": (
            "Run its forward and backward passes through `guard.backward(loss_fn, batch)`, and its update "
            "through `guard.step(optimizer)`."
        ),
        **dict.fromkeys(
            ("prepare_data", "setup", "teardown"),
            "Keep its data on the CPU, and let the steps move each batch to the device.",
        ),
    },
)
# For the functions of Transformers, TRL and torchmetrics, by their names.
_ADVICE = {
    "_generate_and_score_completions": (
        "Generation sees a whole generation batch at once. Lower `generation_batch_size` (or "
        "`steps_per_generation`), in evaluation `per_device_eval_batch_size`, or `max_completion_length`. "
        "Or generate with a vLLM server."
    ),
    "evaluation_loop": (
        "Reduce each batch's logits with `preprocess_logits_for_metrics`, or set `batch_eval_metrics=True`, "
        "or lower `per_device_eval_batch_size`."
    ),
    "_sync_dist": "Build the metric with `thresholds=` or another option that keeps its state small.",
}
_CALL_THE_USER = ("evaluation_loop", "_calculate_rewards")  # Such as `compute_metrics`, which is then named.
_MOVE_THE_MODEL = ("model_to_device", "prepare_model", "_move_model_to_device")


class Location(NamedTuple):
    """Names the hook or function, outside a guarded step, in which memory ran out, and says what to do."""

    name: str
    advice: str = "Let it work on one tensor at a time, or on copies on the CPU."
    moves_the_model: bool = False

    @classmethod
    def of(cls, error: BaseException, framework: Framework) -> Location:
        """Choose the innermost function that is a hook or has advice of its own, or else the user's."""
        stack = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        if any(code.co_name in _MOVE_THE_MODEL for code in stack):
            return cls("the model's move to the device", "", moves_the_model=True)
        split_it = (
            f"Have the guard run that work in micro-batches, with `{framework.run_call}(fn, batch)`, or give "
            "it fewer samples at once."
        )
        users = None  # The outermost of the user's functions so far.
        for code in reversed(stack):
            name, is_own = name_of_code(code), is_users(code.co_filename)
            if code.co_name in _CALL_THE_USER and users is not None:
                break
            if advice := _ADVICE.get(code.co_name) or (is_own and framework.advice.get(code.co_name)):
                return cls(name, advice)
            # A framework's private classes have such names too, for the methods that call the real hooks.
            is_private = name.startswith(("`_", "`on_advance_", "`on_run_"))
            if code.co_name.startswith("on_") and not is_private:
                return cls(name, split_it)
            users = name if is_own else users
        if users is not None:
            return cls(users, split_it)
        outside = [code for code in stack if not code.co_filename.startswith(TORCH_AND_GUARD)] or stack
        advice = "That is a library's own code, so free other memory for it, or use a smaller batch."
        return cls(name_of_code(outside[-1]), advice)


@dataclass
class Situation:
    """Describes the model, and the attempt at which the guard gave up."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    device: torch.device
    phase: str
    training: bool
    sample: str = ""  # One sample's shapes, or the whole batch's if it could not be cut.
    rows_tried: int | None = 1  # The smallest micro-batch tried. None if the batch could not be cut.
    fitted_before: bool = False  # A micro-batch at least this large ran earlier in this run.
    untried: list[str] = field(default_factory=list)  # Sentences on the remedies not yet allowed.
    error: BaseException | None = None
    shortfalls: list[str] = field(default_factory=list)  # Sentences on why a remedy did not free more.
    tokens: int = 0  # In the smallest micro-batch tried, if its largest integer field holds tokens.
    why_not_offloaded: str | None = ""  # Why CPU memory could not take the model. None if it could.
    batch: Sequence[Tensor] = ()
    outlier: str | None = None  # The sample that is far larger than the batch's others.
    fixed_request: str | None = None  # The line that asked for as much for a far smaller micro-batch.
    location: Location | None = None  # Where memory ran out, if that was in a hook or outside a step.


def diagnose(situation: Situation, leaks: LeakWatch) -> Diagnosis:
    """Call this once the failed attempt is released. It never raises, and allocates no tensor."""
    try:
        memory = _MemoryAtStop(situation, leaks)
        cause, explanation = memory.explain()
        advice = "" if situation.location is None else situation.location.advice
        lines = dict.fromkeys([memory.describe(), *explanation, *situation.shortfalls, advice])
        return Diagnosis(cause, "\n".join(filter(None, lines)))
    except Exception as error:  # A dead device or a full host must not replace the error being explained.
        return Diagnosis(
            "unknown", f"Cause: unknown. Memory could not be inspected ({describe_error(error)})."
        )


class _MemoryAtStop:
    """Measures what holds the device's memory, in bytes, and finds the cause from that.

    Gradients and optimizer state count at their full size, whether or not they are allocated yet. If the
    state could be offloaded, only what is on the device now counts.
    """

    def __init__(self, situation: Situation, leaks: LeakWatch) -> None:
        self.situation, model, device = situation, situation.model, situation.device
        self.oom = oom = Figures() if situation.error is None else figures(situation.error)
        # Accelerate, Lightning and Fabric each wrap the optimizer whose name the user knows.
        optimizers = [getattr(one, "optimizer", one) for one in situation.optimizers]
        self.optimizer_names = " and ".join(dict.fromkeys(type(one).__name__ for one in optimizers))
        parameters = [*model.parameters(), *parameters_of(*optimizers)]
        weights, gradients = [*parameters, *model.buffers()], [p.grad for p in parameters if p.is_leaf]
        states = [state for one in optimizers for state in one.state.values() if isinstance(state, dict)]
        state = [value for one in states for value in one.values()]
        self.updates = max((int(one["step"]) for one in states if "step" in one), default=leaks.batches)

        self.weights, self.gradients, self.state = (_size(one, device) for one in (weights, gradients, state))
        allocated = self.weights + self.gradients + self.state
        if situation.training:
            self.gradients = max(self.gradients, _size((p for p in parameters if p.requires_grad), device))
            # A host that a forward pass has filled may well have had room for the state.
            why_not = situation.why_not_offloaded
            if why_not is not None and (why_not, situation.phase) != (HOST_IS_FULL, "forward"):
                self.state = max(self.state, sum(_expected_state(one, device) for one in optimizers))
        self.model = self.weights + self.gradients + self.state
        self.still_needed = self.model - allocated

        in_python = max(_size(gc.get_objects(), device), allocated)
        self.other_tensors = in_python - allocated
        # torch itself holds cuBLAS's workspaces, autograd's graphs and DDP's buckets. A CPU has no count.
        self.internal = 0 if device.type == "cpu" else max(0, in_use(device) + in_pool(device) - in_python)
        self.live = in_python + self.internal
        self.room = known_room(device)  # What was left for the attempt.
        if device.type == "cpu" and oom.allowed is not None and oom.allocated is not None:
            self.room = oom.allowed - min(self.live, oom.allocated)
        self.neighbours, self.leak = neighbours(device, oom), leaks.find(device)

        needed = (one for one in (*weights, *gradients, *state, *situation.batch) if isinstance(one, Tensor))
        sizes = measure_variables(model, SizeEstimator(device, ignored=needed))
        largest = sorted(sizes.items(), key=lambda named: -named[1].bytes)[:_NAMED_VARIABLES]
        least = _NAMED_SHARE * max(self.live, oom.allocated or 0)
        self.variables = {name: held for name, held in largest if held.bytes > least}

    def describe(self) -> str:
        state = f"{self.optimizer_names or 'optimizer'} state"
        sizes = {"weights": self.weights, "gradients": self.gradients, state: self.state}
        text = ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items())
        if self.still_needed:
            text += f" ({format_bytes(self.still_needed)} of these not allocated now)"
        others = {
            "other live tensors": self.other_tensors,
            "torch's own workspaces and graphs": self.internal or None,
            "cache": self.oom.cached,
            "other processes": (self.neighbours and self.neighbours.held) or None,
        }
        text += "".join(f", {name} {format_bytes(size)}" for name, size in others.items() if size is not None)
        left = "" if self.room is None else f"; {format_bytes(max(self.room, 0))} left"
        return f"Memory on {self.situation.device}: {text}{left}."

    def explain(self) -> Explanation:
        """A model that would not fit on the empty device is the cause, whatever else is wrong."""
        situation, oom = self.situation, self.oom
        fits_empty_device = self.model <= (oom.allowed or oom.capacity or self.model)
        found = self._largest_waste() or self._unclear_error() or self._probable_leak()
        if fits_empty_device and found:
            return found
        if not fits_empty_device:
            cause, lines = self._model_too_large()
        elif situation.location is not None:
            cause, lines = self._outside_step(situation.location)
        elif self._model_fills_the_device():
            held = sum(one.bytes for one in self.variables.values())
            cause, lines = self._model_too_large()
            if held >= max(oom.asked or 0, _WORKING_SHARE * self.model):
                cause, lines = "variable", ["Cause: variables hold the room that the model leaves."]
        elif situation.fitted_before:
            cause = "unknown"
            lines = [
                "Cause: unknown. A micro-batch this large fitted earlier in the run, and no leak, other "
                "process or fragmentation was seen to take its room."
            ]
        elif situation.fixed_request and not situation.outlier:
            asked, line = format_bytes(oom.asked or 0), situation.fixed_request
            cause = "model_too_large"
            lines = [
                f"Cause: the step asks for {asked} at {line}, whatever the size of the micro-batch.",
                "Make that tensor smaller or compute it in pieces, or use a larger device.",
            ]
        else:
            cause, lines = self._sample_too_large()
        return cause, [*lines, *self._what_could_be_freed()]

    def _largest_waste(self) -> Explanation | None:
        """Blame a leak, other processes or fragmentation, whichever holds most, if it holds enough."""
        oom, leak, others, fitted = self.oom, self.leak, self.neighbours, self.situation.fitted_before
        found: dict[int, Explanation] = {}  # By the bytes that it holds.
        if oom.show_fragmentation:
            allocated, cached = oom.allocated or 0, oom.cached or 0
            sizes = f"{format_bytes(allocated + cached)} is reserved and only {format_bytes(allocated)}"
            cause = f"Cause: fragmentation. {sizes} allocated, but no free block is large enough."
            found[cached] = "fragmentation", [cause, _allocator_advice()]
        if others and others.matter(oom) and (fitted or others.held >= _CROWDING_SHARE * others.gpu.total):
            advice = "Stop them, give a longer `wait`, or choose a device with oomguard.freest_devices(n)."
            found[others.held] = "other_process", [f"Cause: other processes hold {others}.", advice]
        # A small leak explains a failure of what fitted before. For what never fitted, it must be large.
        asked = oom.asked or 0
        enough = max(asked / 20, self.live / 100) if fitted else max(asked, _CROWDING_SHARE * self.live)
        if leak is not None and leak.bytes >= enough:
            found[leak.bytes] = "leak", [f"Cause: a leak. {leak}.", advice_for(leak.name, leak.last)]
        return found[max(found)] if found else None

    def _unclear_error(self) -> Explanation | None:
        error = self.situation.error
        if error is not None and classify(error) is not Kind.AMBIGUOUS:
            return None
        lines = ["Cause: unknown. No error shows for certain that memory ran out."]
        if "could not create a primitive" in str(error):
            lines.append(
                "Once oneDNN has lacked the memory to compile a kernel, it compiles no more on that thread. "
                "Set torch.backends.mkldnn.enabled = False to do without it."
            )
        return "unknown", lines

    def _probable_leak(self) -> Explanation | None:
        """A leak that stops the run at its first OOM is measured only once, so its growth was not seen."""
        has_run_before = self.updates > 1 and (self.situation.fitted_before or self._is_between_batches())
        for name, held in self.variables.items():
            if has_run_before and held.items >= _ITEMS_OF_A_LEAK:
                holds = f"{name} now holds {format_bytes(held.bytes)} in {held.items:,} items"
                cause = f"Cause: probably a leak. Earlier steps like this one fitted, and {holds}."
                return "leak", [cause, advice_for(name, held)]
        return None

    def _is_between_batches(self) -> bool:
        return self.situation.phase.startswith(("optimizer", "logging"))

    def _model_fills_the_device(self) -> bool:
        situation = self.situation
        if self._is_between_batches():
            return True  # No sample is on the device then.
        if situation.fitted_before:  # Perhaps only until the first update made the optimizer's state.
            return situation.training and self.state > 0 and self.updates <= 1
        # A request larger than the whole model must be due to the sample, whatever else is wrong.
        if self.room is None or (self.oom.asked or 0) > self.model:
            return False
        return self.room - self.still_needed < _WORKING_SHARE * self.model

    def _model_too_large(self) -> Explanation:
        parts, ways = "weights", ["a smaller model", "weights in lower precision"]
        if self.gradients:
            parts = "weights and gradients"
        if self.gradients > _WORKING_SHARE * self.weights:
            ways += ["fewer trainable parameters (freeze layers, or LoRA)", "sharding with FSDP2"]
        if self.state:
            parts = f"weights, gradients and {self.optimizer_names} state"
            ways.insert(0, "an optimizer with less state (SGD, Adafactor, an 8-bit one)")
        needs = f"Its {parts} need {format_bytes(self.model)} at any batch size, and leave no room to run."
        lines = [f"Cause: the model is too large. {needs}", f"Use {', '.join(ways)}, or a larger device."]
        if self.state or self.situation.device.type == "cuda":
            lines.append(self.situation.why_not_offloaded or "")
        return "model_too_large", lines

    def _outside_step(self, location: Location) -> Explanation:
        if not location.moves_the_model:
            return "outside_step", [f"Cause: {location.name} needs more memory than is left."]
        model = self.situation.model
        size = format_bytes(sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())))
        return "model_too_large", [
            f"Cause: the model is too large. Its weights need {size}, and do not fit on the device.",
            "Use a smaller model, weights in lower precision, sharding with FSDP2, or a larger device.",
        ]

    def _sample_too_large(self) -> Explanation:
        situation = self.situation
        what = f"one sample ({situation.sample})"
        advice = "Make the samples smaller (crop, resize or truncate them), or use a larger device."
        if situation.rows_tried is None:
            what = f"the whole batch ({situation.sample}), which could not be cut,"
            advice = "Let the guard cut the batch, or use a smaller batch or a larger device."
        elif situation.rows_tried > 1:
            what = f"the smallest micro-batch tried ({situation.rows_tried} of {situation.sample})"
        elif situation.outlier:
            what = f"{situation.outlier},"
            advice = "Cap that field's size in the dataset, leave such samples out, or use a larger device."
        cause = f"Cause: {what} is too large for the room that the model leaves."
        return "sample_too_large", [cause, self._logits(), *situation.untried, advice]

    def _logits(self) -> str:
        """Name a language model's logits, if the request that failed was of their size."""
        heads = language_model_heads(self.situation.model.modules())
        tokens, vocabulary = self.situation.tokens, max((head.out_features for head in heads), default=0)
        size, asked = 4 * tokens * vocabulary, self.oom.asked or 0
        taken = asked + max((self.oom.allocated or 0) - self.live, 0)
        # They may be in 16 bits. With their loss they are held three times, and CUDA rounds a request up.
        if not size or asked < 0.45 * size or taken > 10 * size:
            return ""
        shape = f"{tokens:,} tokens x a vocabulary of {vocabulary:,}"
        return f"The logits are what does not fit: {shape} take {format_bytes(size)} in float32."

    def _what_could_be_freed(self) -> list[str]:
        lines = []
        if held := [f"{name} holds {format_bytes(one.bytes)}" for name, one in self.variables.items()]:
            advice = "Delete what is no longer needed, and keep the rest on the CPU."
            lines.append(f"The variable {', and '.join(held)}. {advice}")
        if self.neighbours is not None and self.neighbours.matter(self.oom):
            lines.append(f"Other processes also hold {self.neighbours}.")
        if self.oom.show_much_cached:
            lines.append(f"Much memory is also reserved and unallocated. {_allocator_advice()}")
        return lines


def _allocator_advice() -> str:
    settings = (os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    if expandable_segments() or any("expandable_segments:True" in setting for setting in settings):
        return "expandable_segments is already on: pad batches to a few fixed shapes, so blocks are reused."
    return "Start the run with PYTORCH_ALLOC_CONF=expandable_segments:True in its environment."


def _expected_state(optimizer: Optimizer, device: torch.device) -> int:
    kind, size = type(optimizer), 0
    if not kind.__module__.startswith("torch."):
        return 0  # Another library's AdamW may keep 8 bits a value.
    for group in optimizer.param_groups:
        copies = _STATE_COPIES.get(kind.__name__, 0) + sum(map(bool, map(group.get, _OPTIONS_WITH_A_COPY)))
        size += copies * _size((p for p in group["params"] if p.requires_grad), device)
    return size


def _size(values: Iterable[Any], device: torch.device) -> int:
    """Return the bytes that the tensors among these values hold on the device. Each storage counts once."""
    tensors = (value for value in values if issubclass(type(value), Tensor))
    return sum(dict(storage for tensor in tensors for storage in storages(tensor, device)).values())
