"""Name the hook or function in which memory ran out outside a guarded step, and the way out of that."""

from __future__ import annotations

import traceback
from types import CodeType
from typing import NamedTuple

from oomguard.introspection.objects import is_users
from oomguard.reporting.failure import LIBRARIES

_COLLECTED = (
    "Reduce each batch's logits with `preprocess_logits_for_metrics`, or set `batch_eval_metrics=True`, or "
    "lower `per_device_eval_batch_size`."
)
# By the name of a function that was running, the way out. The innermost such function decides.
_WAYS_OUT = {
    "_generate_and_score_completions": (
        "Generation sees a whole generation batch at once. Lower `generation_batch_size` (or "
        "`steps_per_generation`), in evaluation `per_device_eval_batch_size`, or `max_completion_length`. "
        "Or generate with a vLLM server."
    ),
    "evaluation_loop": _COLLECTED,
    "training_step": (
        "Run its forward and backward passes through `guard.backward(loss_fn, batch)`, and its update "
        "through `guard.step(optimizer)`."
    ),
    "_sync_dist": "Build the metric with `thresholds=` or another option that keeps its state small.",
}
_MOVING = ("model_to_device", "prepare_model", "_move_model_to_device")


class Place(NamedTuple):
    """Where an OOM was raised."""

    name: str
    way_out: str
    moves_the_model: bool
    is_in_backward: bool

    @classmethod
    def of(cls, error: BaseException, run_call: str) -> Place:
        """`run_call` is how the user's code reaches the guard's `run` in this framework."""
        stack = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        names = [code.co_name for code in stack]
        is_in_backward = "_engine_run_backward" in names
        if not set(names).isdisjoint(_MOVING):
            return cls("the model's move to the device", "", True, False)
        for code in reversed(stack):
            if code.co_name in _WAYS_OUT:
                return cls(_name(code), _WAYS_OUT[code.co_name], False, is_in_backward)
            if _is_hook(code):
                break
        else:
            outside = [one for one in stack if not one.co_filename.startswith(LIBRARIES)] or stack
            code = next((one for one in stack if is_users(one.co_filename)), outside[-1])
        way_out = (
            f"Have the guard run that work in micro-batches, with `{run_call}(fn, batch)`, or give it fewer "
            "samples at once."
        )
        return cls(_name(code), way_out, False, is_in_backward)


def _is_hook(code: CodeType) -> bool:
    """A framework's private classes have such names too, for the methods that call the real hooks."""
    return code.co_name.startswith("on_") and not _name(code).startswith("`_")


def _name(code: CodeType) -> str:
    name: str = getattr(code, "co_qualname", code.co_name)  # Python 3.10 knows no class name here.
    return f"`{name.rpartition('<locals>.')[2]}`"
