"""Say what holds the memory, why it ran out, and what to change."""

from __future__ import annotations

import gc
import os
import traceback
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from oomguard.diagnostics.device import expandable_segments, in_pool, in_use, known_room
from oomguard.diagnostics.host_limits import HOST_IS_FULL
from oomguard.diagnostics.leaks import LeakWatch, SizeEstimator, measure_variables, storages
from oomguard.diagnostics.neighbours import neighbours
from oomguard.diagnostics.recognise import Figures, Kind, amounts, classify, figures
from oomguard.errors import Cause, Diagnosis
from oomguard.model_index import language_model_heads
from oomguard.objects import OWN_FOLDER, is_users
from oomguard.tensors import parameters_of
from oomguard.units import format_bytes

# A record of one OOM that keeps none of the failed attempt's tensors alive.

LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, OWN_FOLDER)
# Lightning calls these in the middle of a step or an update, whose own needs are then not the cause.
_HOOKS_WITHIN = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")


@dataclass(frozen=True)
class Failure:
    """One OOM, and where in the run it happened."""

    error: BaseException
    step: int
    phase: str
    training: bool
    batch: str
    origin: str  # The file and line, outside torch and the guard, that asked for the memory.
    hook: str | None = None  # The hook within a step or an update that asked for it.

    @classmethod
    def of(cls, error: BaseException, step: int, phase: str, training: bool, batch: str = "") -> Failure:
        """This removes the traceback from `error`, since its frames hold the failed attempt's tensors."""
        lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        outside = [f"{file}:{line}" for file, line in lines if not file.startswith(LIBRARIES)]
        # An update's operators are retried where they fail, so their callers are not in the traceback yet.
        frames = chain(traceback.walk_tb(error.__traceback__), traceback.walk_stack(None))
        codes = (frame.f_code for frame, _ in frames)
        hook = next((name_of(code) for code in codes if code.co_name in _HOOKS_WITHIN), None)
        drop_tracebacks(error)
        return cls(error, step, phase, training, batch, outside[-1] if outside else "", hook)

    def device(self, otherwise: torch.device) -> torch.device:
        """The GPU that the error names. With a model on several, that need not be the first."""
        index = figures(self.error).gpu
        return otherwise if index is None or not torch.cuda.is_initialized() else torch.device("cuda", index)

    def describe(self) -> str:
        phase = self.hook or (self.phase if self.training else "evaluation")
        details = "; ".join(filter(None, (self.batch and f"batch of {self.batch}", amounts(self.error))))
        elsewhere = f" on rank {self.error.rank}" if hasattr(self.error, "rank") else ""
        headline = f"out of memory{elsewhere} in {phase} at step {self.step}"
        return f"{headline} ({details})" if details else headline


def name_of(code: CodeType) -> str:
    name: str = getattr(code, "co_qualname", code.co_name)  # Python 3.10 knows no class name here.
    return f"`{name.rpartition('<locals>.')[2]}`"


def drop_tracebacks(error: BaseException) -> None:
    pending: list[object] = [error]
    seen = set()
    while pending:
        link = pending.pop()
        if isinstance(link, BaseException) and id(link) not in seen:
            seen.add(id(link))
            link.__traceback__ = None
            pending += [link.__cause__, link.__context__, getattr(link, "inner_exception", None)]


# Measure what holds a device's memory, and what training has yet to allocate there.

# Copies of each parameter that torch's optimizers keep, before their options add more.
_STATE_COPIES = {
    **dict.fromkeys(("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "SparseAdam", "Adadelta", "Rprop"), 2),
    **dict.fromkeys(("RMSprop", "Adagrad", "ASGD", "Muon"), 1),
}
_OPTIONS_WITH_A_COPY = {
    "Adam": ["amsgrad"],
    "AdamW": ["amsgrad"],
    "SGD": ["momentum"],
    "RMSprop": ["momentum", "centered"],
}


class Holdings:
    """Bytes on one device. Gradients and optimizer state count at their full size, allocated yet or not.

    If the state can live on the host, only what is on the device now counts.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        device: torch.device,
        training: bool,
        state_can_leave: bool = False,
    ) -> None:
        optimizers = list(map(_unwrapped, optimizers))
        self.optimizer_names = " and ".join(dict.fromkeys(type(one).__name__ for one in optimizers))
        parameters = list({id(p): p for p in (*model.parameters(), *parameters_of(*optimizers))}.values())
        self.weights = _size([*parameters, *model.buffers()], device)
        self.gradients = _size((p.grad for p in parameters if p.is_leaf), device)
        self.state = sum(_size(_state_of(optimizer), device) for optimizer in optimizers)
        allocated = self.weights + self.gradients + self.state
        if training:
            self.gradients = max(self.gradients, _size((p for p in parameters if p.requires_grad), device))
        if training and not state_can_leave:
            self.state = max(self.state, sum(_expected_state(optimizer, device) for optimizer in optimizers))
        self.model = self.weights + self.gradients + self.state
        self.still_needed = self.model - allocated
        visible = max(_size(gc.get_objects(), device), allocated)
        self.others = visible - allocated  # The other tensors that Python holds.
        # What torch itself holds: cuBLAS's workspaces, autograd's graphs, DDP's buckets. A CPU has no count.
        self.internal = 0 if device.type == "cpu" else max(0, in_use(device) + in_pool(device) - visible)
        self.live = visible + self.internal
        self._model, self._device = model, device
        states = (value for optimizer in optimizers for value in _state_of(optimizer))
        self._needed = [*parameters, *model.buffers(), *(p.grad for p in parameters if p.is_leaf), *states]

    def variables(self, batch: Sequence[Tensor]) -> dict[str, int]:
        """What each of the user's variables holds besides the model, its optimizers and this batch."""
        estimator = SizeEstimator(self._device)
        for tensor in (*self._needed, *batch):
            if isinstance(tensor, Tensor) and not is_lazy(tensor):
                estimator.measure(tensor.detach())
        return {name: held.bytes for name, held in measure_variables(self._model, estimator).items()}


def steps_taken(optimizers: Sequence[Optimizer]) -> int | None:
    """The most updates that any parameter has had, if the optimizers count them."""
    states = (state for optimizer in optimizers for state in _unwrapped(optimizer).state.values())
    steps = (state["step"] for state in states if isinstance(state, dict) and "step" in state)
    return max(map(int, steps), default=None)


def _unwrapped(optimizer: Any) -> Any:
    """Accelerate, Lightning and Fabric each wrap the optimizer whose name the user knows."""
    return getattr(optimizer, "optimizer", optimizer)


def _state_of(optimizer: Optimizer) -> list[object]:
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    return [value for state in states for value in state.values()]


def _expected_state(optimizer: Optimizer, device: torch.device) -> int:
    name, size = type(optimizer).__name__, 0
    if not type(optimizer).__module__.startswith("torch."):
        return 0  # Another library's AdamW may keep 8 bits a value.
    for group in optimizer.param_groups:
        options = _OPTIONS_WITH_A_COPY.get(name, ())
        copies = _STATE_COPIES.get(name, 0) + sum(bool(group[option]) for option in options)
        size += copies * _size((p for p in group["params"] if p.requires_grad), device)
    return size


def _size(values: Iterable[Any], device: torch.device) -> int:
    tensors = (value for value in values if issubclass(type(value), Tensor))
    return sum(dict(storage for tensor in tensors for storage in storages(tensor, device)).values())


# Name the hook or function in which memory ran out outside a guarded step, and the way out of that.

_COLLECTED = (
    "Reduce each batch's logits with `preprocess_logits_for_metrics`, or set `batch_eval_metrics=True`, or "
    "lower `per_device_eval_batch_size`."
)
_BEFORE_AND_AFTER = "Keep its data on the host, and let the steps move each batch to the device."
_WITHIN_STEP = "Let it work on one tensor at a time, or on copies on the host."
# By the name of a function that was running, the way out. The innermost such function decides.
_WAYS_OUT = {
    "_generate_and_score_completions": (
        "Generation sees a whole generation batch at once. Lower `generation_batch_size` (or "
        "`steps_per_generation`), in evaluation `per_device_eval_batch_size`, or `max_completion_length`. "
        "Or generate with a vLLM server."
    ),
    "evaluation_loop": _COLLECTED,
    "_sync_dist": "Build the metric with `thresholds=` or another option that keeps its state small.",
}
# These call the user's own functions, such as `compute_metrics`, which are then the place.
_CALLING_OUT = ("evaluation_loop", "_calculate_rewards")
_IN_A_LIBRARY = (
    "That is a library's own code, so leave it more room: free other memory, or use a smaller batch."
)
_MOVING = ("model_to_device", "prepare_model", "_move_model_to_device")


class Framework(NamedTuple):
    """The ways out that differ between frameworks."""

    run_call: str  # How the user's code reaches the guard's `run`.
    ways_out: Mapping[str, str] = {}  # For the user's own functions, by their names.


TRAINER = Framework("oomguard.Guard(model).run")
LIGHTNING = Framework(
    "OOMGuard.of(pl_module).run",
    {
        "training_step": (
            "Run its forward and backward passes through `guard.backward(loss_fn, batch)`, and its update "
            "through `guard.step(optimizer)`."
        ),
        **dict.fromkeys(("prepare_data", "setup", "teardown"), _BEFORE_AND_AFTER),
    },
)


class Place(NamedTuple):
    """Where an OOM was raised."""

    name: str
    way_out: str
    moves_the_model: bool = False

    @classmethod
    def of(cls, error: BaseException, framework: Framework) -> Place:
        stack = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        names = [code.co_name for code in stack]
        if not set(names).isdisjoint(_MOVING):
            return cls("the model's move to the device", "", moves_the_model=True)
        code, way_out = _blamed(stack, framework)
        way_out = way_out or (
            f"Have the guard run that work in micro-batches, with `{framework.run_call}(fn, batch)`, or give "
            "it fewer samples at once."
        )
        return cls(name_of(code), way_out)

    @classmethod
    def within_step(cls, hook: str) -> Place:
        return cls(hook, _WITHIN_STEP)


def _blamed(stack: list[CodeType], framework: Framework) -> tuple[CodeType, str | None]:
    """The function to name, and its way out if it has one of its own."""
    users = None  # The outermost of the user's functions so far.
    for code in reversed(stack):
        if code.co_name in _CALLING_OUT and users is not None:
            return users, None
        if code.co_name in _WAYS_OUT:
            return code, _WAYS_OUT[code.co_name]
        if code.co_name in framework.ways_out and is_users(code.co_filename):
            return code, framework.ways_out[code.co_name]
        if _is_hook(code):
            return code, None
        users = code if is_users(code.co_filename) else users
    if users is not None:
        return users, None
    outside = [one for one in stack if not one.co_filename.startswith(LIBRARIES)] or stack
    return outside[-1], _IN_A_LIBRARY


def _is_hook(code: CodeType) -> bool:
    """A framework's private classes have such names too, for the methods that call the real hooks."""
    return code.co_name.startswith("on_") and not name_of(code).startswith("`_")


_CROWDING_SHARE = 0.2  # What a leak or another process must hold to be blamed for a size that never fitted.
_WORKING_SHARE = 0.1  # A model that leaves less than this much of its own size cannot run any sample.
_NAMED_SHARE = 0.1  # Of the memory in use. A variable that holds this much is named.
_NAMED_VARIABLES = 3
_ONEDNN_ADVICE = (
    "Once oneDNN has lacked the memory to compile a kernel, it compiles no more on that thread. "
    "Set torch.backends.mkldnn.enabled = False to do without it."
)


@dataclass
class Situation:
    """The model, and the attempt at which the guard gave up."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    device: torch.device
    phase: str
    training: bool
    sample: str  # One sample's shapes, or the whole batch's if it could not be cut.
    rows_tried: int | None  # The smallest micro-batch tried. None if the batch could not be cut.
    fitted_before: bool  # A micro-batch at least this large ran earlier in this run.
    untried: list[str] = field(default_factory=list)  # Sentences on the remedies not yet allowed.
    error: BaseException | None = None
    shortfalls: list[str] = field(default_factory=list)  # Sentences on why a remedy did not free more.
    tokens: int = 0  # In the smallest micro-batch tried, if its largest integer field holds tokens.
    why_not_offloaded: str | None = ""  # Why the host could not take the model. None if it could.
    batch: Sequence[Tensor] = ()
    outlier: str | None = None  # The sample that is far larger than the batch's others.
    fixed_request: str | None = None  # The line that asked for as much for a far smaller micro-batch.
    place: Place | None = None  # Where memory ran out, if that was in a hook or outside a guarded step.


class _Evidence:
    """All that can be measured about a situation."""

    def __init__(self, situation: Situation, leaks: LeakWatch) -> None:
        self.situation, device = situation, situation.device
        # A host that a step has filled may well have had room for the state.
        is_filled_by_step = situation.why_not_offloaded == HOST_IS_FULL and situation.phase == "forward"
        state_can_leave = situation.why_not_offloaded is None or is_filled_by_step
        self.held = Holdings(
            situation.model, situation.optimizers, device, situation.training, state_can_leave
        )
        self.oom = oom = Figures() if situation.error is None else figures(situation.error)
        self.room = known_room(device)  # What was left for the attempt.
        if device.type == "cpu" and oom.allowed is not None and oom.allocated is not None:
            self.room = oom.allowed - min(self.held.live, oom.allocated)
        self.others, self.leak, self.batches_run = neighbours(device, oom), leaks.find(), leaks.batches
        in_use = max(self.held.live, oom.allocated or 0)
        sizes = Counter(self.held.variables(situation.batch)).most_common(_NAMED_VARIABLES)
        self.variables = {name: size for name, size in sizes if size > _NAMED_SHARE * in_use}


def diagnose(situation: Situation, leaks: LeakWatch) -> Diagnosis:
    """Call once the failed attempt is released. Never raises, and allocates no tensor."""
    try:
        evidence = _Evidence(situation, leaks)
        cause, explanation = _explain(evidence)
        ways_out = [*situation.shortfalls, *([] if situation.place is None else [situation.place.way_out])]
        lines = dict.fromkeys([_facts(evidence), *explanation, *ways_out])
        return Diagnosis(cause, "\n".join(filter(None, lines)))
    except Exception as error:  # A dead device or a full host must not replace the error being explained.
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        return Diagnosis("unknown", f"Cause: unknown. Memory could not be inspected ({reason}).")


def _explain(evidence: _Evidence) -> tuple[Cause, list[str]]:
    situation, held, oom = evidence.situation, evidence.held, evidence.oom
    if held.model > (oom.allowed or oom.capacity or held.model):
        return _model_too_large(evidence)  # It would not fit on the empty device.
    suspects = [found for check in (_leak, _other_process, _fragmentation) if (found := check(evidence))]
    if suspects:
        _, cause, lines = max(suspects, key=lambda suspect: suspect[0])
        return cause, lines
    if situation.error is None or classify(situation.error) is Kind.AMBIGUOUS:
        lines = ["Cause: unknown. No error shows for certain that memory ran out."]
        is_onednn = "could not create a primitive" in str(situation.error)
        return "unknown", [*lines, _ONEDNN_ADVICE] if is_onednn else lines
    if situation.place is not None:
        return _outside_step(evidence, situation.place)
    if _model_fills_the_device(evidence):
        frees_enough = sum(evidence.variables.values()) >= max(oom.asked or 0, _WORKING_SHARE * held.model)
        return _held_by_variables(evidence) if frees_enough else _model_too_large(evidence)
    if situation.fitted_before:
        return "unknown", [
            "Cause: unknown. A micro-batch this large fitted earlier in the run, and no leak, "
            "other process or fragmentation was seen to take its room.",
            *_variables(evidence),
        ]
    if situation.fixed_request and not situation.outlier:
        return _fixed_need(evidence)
    return _sample_too_large(evidence)


def _facts(evidence: _Evidence) -> str:
    held = evidence.held
    state = f"{held.optimizer_names} state" if held.optimizer_names else "optimizer state"
    sizes = {"weights": held.weights, "gradients": held.gradients, state: held.state}
    facts = ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items())
    if held.still_needed:
        facts += f" ({format_bytes(held.still_needed)} of these not allocated now)"
    facts += f", other live tensors {format_bytes(held.others)}"
    if held.internal:
        facts += f", torch's own workspaces and graphs {format_bytes(held.internal)}"
    if evidence.oom.cached is not None:
        facts += f", cache {format_bytes(evidence.oom.cached)}"
    if evidence.others is not None and evidence.others.held:
        facts += f", other processes {format_bytes(evidence.others.held)}"
    if evidence.room is not None:
        facts += f"; {format_bytes(max(evidence.room, 0))} left"
    return f"Memory on {evidence.situation.device}: {facts}."


def _leak(evidence: _Evidence) -> tuple[int, Cause, list[str]] | None:
    leak, asked, live = evidence.leak, evidence.oom.asked or 0, evidence.held.live
    # A small leak explains a failure of what fitted before. For what never fitted, it must be large.
    fitted = evidence.situation.fitted_before
    enough = max(asked / 20, live / 100) if fitted else max(asked, _CROWDING_SHARE * live)
    if leak is None or leak.grown < enough:
        return None
    return leak.grown, "leak", [f"Cause: a leak. {leak}.", leak.advice]


def _other_process(evidence: _Evidence) -> tuple[int, Cause, list[str]] | None:
    others = evidence.others
    if others is None or not others.matter(evidence.oom):
        return None
    if not evidence.situation.fitted_before and others.held < _CROWDING_SHARE * others.card.total:
        return None
    advice = "Stop them, give a longer `wait`, or choose a device with oomguard.freest_devices(n)."
    return others.held, "other_process", [f"Cause: other processes hold {others}.", advice]


def _fragmentation(evidence: _Evidence) -> tuple[int, Cause, list[str]] | None:
    oom = evidence.oom
    cached = oom.cached or 0
    if not oom.show_fragmentation:
        return None
    reserved, allocated = format_bytes((oom.allocated or 0) + cached), format_bytes(oom.allocated or 0)
    cause = f"{reserved} is reserved and only {allocated} allocated, but no free block is large enough."
    return cached, "fragmentation", [f"Cause: fragmentation. {cause}", _allocator_advice()]


def _allocator_advice() -> str:
    settings = (os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    if expandable_segments() or any("expandable_segments:True" in setting for setting in settings):
        return "expandable_segments is already on: pad batches to a few fixed shapes, so blocks are reused."
    return "Start the run with PYTORCH_ALLOC_CONF=expandable_segments:True in its environment."


def _model_fills_the_device(evidence: _Evidence) -> bool:
    situation, held = evidence.situation, evidence.held
    if situation.phase.startswith(("optimizer", "logging")):
        return True  # No sample is on the device then.
    if situation.fitted_before:  # Perhaps only until the first update made the optimizer's state.
        steps = steps_taken(situation.optimizers)
        updates = evidence.batches_run if steps is None else steps
        return situation.training and held.state > 0 and updates <= 1
    if evidence.room is None:
        return False
    spare, working = evidence.room - held.still_needed, _WORKING_SHARE * held.model
    # A request larger than the whole model must be due to the sample, whatever else is wrong.
    return spare < working and (evidence.oom.asked or 0) <= held.model


def _model_too_large(evidence: _Evidence) -> tuple[Cause, list[str]]:
    held = evidence.held
    parts, ways = "weights", ["a smaller model", "weights in lower precision"]
    if held.gradients:
        parts = "weights and gradients"
    if held.gradients > _WORKING_SHARE * held.weights:
        ways += ["fewer trainable parameters (freeze layers, or LoRA)", "sharding over devices with FSDP2"]
    if held.state:
        parts = f"weights, gradients and {held.optimizer_names} state"
        ways.insert(0, "an optimizer with less state (SGD, Adafactor, an 8-bit one)")
    needs = f"Its {parts} need {format_bytes(held.model)} at any batch size, and leave no room to run."
    lines = [f"Cause: the model is too large. {needs}", f"Use {', '.join(ways)}, or a larger device."]
    if (held.state or evidence.situation.device.type == "cuda") and (
        obstacle := evidence.situation.why_not_offloaded
    ):
        lines.append(obstacle)
    return "model_too_large", [*lines, *_asides(evidence)]


def _held_by_variables(evidence: _Evidence) -> tuple[Cause, list[str]]:
    cause = "Cause: variables hold the room that the model leaves."
    return "variable", [cause, *_asides(evidence)]


def _outside_step(evidence: _Evidence, place: Place) -> tuple[Cause, list[str]]:
    if place.moves_the_model:
        model = evidence.situation.model
        size = format_bytes(sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())))
        ways = "Use a smaller model, weights in lower precision, sharding with FSDP2, or a larger device."
        cause = f"Cause: the model is too large. Its weights need {size}, and do not fit on the device."
        return "model_too_large", [cause, ways, *_asides(evidence)]
    cause = f"Cause: {place.name} needs more than the room that is left."
    if (own := (evidence.oom.allocated or 0) - evidence.held.live) > 0:
        cause += f" It had taken {format_bytes(own)} by then."
    return "outside_step", [cause, *_asides(evidence)]


def _fixed_need(evidence: _Evidence) -> tuple[Cause, list[str]]:
    asked, line = format_bytes(evidence.oom.asked or 0), evidence.situation.fixed_request
    return "model_too_large", [
        f"Cause: the step asks for {asked} at {line}, whatever the size of the micro-batch.",
        "Make that tensor smaller or compute it in pieces, or use a larger device.",
        *_asides(evidence),
    ]


def _sample_too_large(evidence: _Evidence) -> tuple[Cause, list[str]]:
    situation = evidence.situation
    what = f"one sample ({situation.sample}) is too large"
    advice = "Make the samples smaller (crop, resize or truncate them), or use a larger device."
    if situation.rows_tried is None:
        what = f"the whole batch ({situation.sample}), which could not be cut, is too large"
        advice = "Let the guard cut the batch, or use a smaller batch or a larger device."
    elif situation.rows_tried > 1:
        what = f"the smallest micro-batch tried ({situation.rows_tried} of {situation.sample}) is too large"
    elif situation.outlier:
        what = f"{situation.outlier}, is too large"
        advice = "Cap that field's size in the dataset, or leave such samples out, or use a larger device."
    lines = [
        f"Cause: {what} for the room that the model leaves.",
        *_logits(evidence),
        *situation.untried,
        advice,
    ]
    return "sample_too_large", [*lines, *_asides(evidence)]


def _logits(evidence: _Evidence) -> list[str]:
    """A sentence on a language model's logits, if the request that failed was of their size."""
    situation, oom = evidence.situation, evidence.oom
    vocabulary = max(
        (head.out_features for head in language_model_heads(situation.model.modules())), default=0
    )
    size, asked = 4 * situation.tokens * vocabulary, oom.asked or 0
    taken = asked + max((oom.allocated or 0) - evidence.held.live, 0)
    # They may be in 16 bits. With their loss they are held three times, and CUDA rounds a request up.
    if not size or asked < 0.45 * size or taken > 10 * size:
        return []
    shape = f"{situation.tokens:,} tokens x a vocabulary of {vocabulary:,}"
    return [f"The logits are what does not fit: {shape} take {format_bytes(size)} in float32."]


def _variables(evidence: _Evidence) -> list[str]:
    held = [f"{name} holds {format_bytes(size)}" for name, size in evidence.variables.items()]
    way_out = "Delete what is no longer needed, and keep the rest on the host."
    return [f"The variable {', and '.join(held)}. {way_out}"] if held else []


def _asides(evidence: _Evidence) -> list[str]:
    """Sentences on memory that could be freed, though it was not shown to be the cause."""
    held, lines = evidence.held, _variables(evidence)
    if not lines and evidence.situation.device.type != "cpu" and held.others > _CROWDING_SHARE * held.live:
        size = format_bytes(held.others)
        lines.append(f"Other live tensors hold {size}: keep data and copies on the host.")
    if evidence.others is not None and evidence.others.matter(evidence.oom):
        lines.append(f"Other processes also hold {evidence.others}.")
    if evidence.oom.show_much_cached:
        lines.append(f"Much memory is also reserved and unallocated. {_allocator_advice()}")
    return lines
