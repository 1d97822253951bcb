"""Name the hook or function in which memory ran out outside a guarded step, and the way out of that."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from types import CodeType
from typing import NamedTuple

from oomguard.introspection.objects import is_users
from oomguard.reporting.failure import LIBRARIES, name_of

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
