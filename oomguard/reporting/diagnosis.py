"""Say what holds the memory, why it ran out, and what to change."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.errors import Cause, Diagnosis
from oomguard.memory.allocator import expandable_segments
from oomguard.memory.device import known_room
from oomguard.memory.host.budget import HOST_IS_FULL
from oomguard.memory.leaks import LeakWatch
from oomguard.memory.neighbours import neighbours
from oomguard.memory.recognise import Figures, Kind, classify, figures
from oomguard.remedies.chunking.heads import Heads
from oomguard.reporting.holdings import Holdings, steps_taken
from oomguard.reporting.places import Place
from oomguard.units import format_bytes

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
    vocabulary = Heads(list(situation.model.modules())).vocabulary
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
