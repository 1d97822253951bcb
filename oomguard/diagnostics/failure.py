"""Records an OOM and where it happened, without keeping the failed attempt's tensors alive."""

from __future__ import annotations

import os
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from types import CodeType
from typing import NamedTuple

import torch

from oomguard.diagnostics.recognise import amounts, figures
from oomguard.objects import OWN_FOLDER, is_users

_TORCH_AND_GUARD = (os.path.dirname(torch.__file__) + os.sep, OWN_FOLDER)
# Lightning calls these in the middle of a step or an update, whose own needs are then not the cause.
HOOKS_WITHIN = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")


@dataclass(frozen=True)
class Failure:
    """This is one OOM, with the step and the phase in which it happened."""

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
        outside = [f"{file}:{line}" for file, line in lines if not file.startswith(_TORCH_AND_GUARD)]
        # An update's operators are retried where they fail, so their callers are not in the traceback yet.
        frames = chain(traceback.walk_tb(error.__traceback__), traceback.walk_stack(None))
        codes = (frame.f_code for frame, _ in frames)
        hook = next((_name_of(code) for code in codes if code.co_name in HOOKS_WITHIN), None)
        drop_tracebacks(error)
        return cls(error, step, phase, training, batch, outside[-1] if outside else "", hook)

    def device(self, otherwise: torch.device) -> torch.device:
        """Return the GPU that the error names. With a model on several, that need not be the first."""
        index = figures(self.error).gpu
        return otherwise if index is None or not torch.cuda.is_initialized() else torch.device("cuda", index)

    def describe(self) -> str:
        phase = self.hook or (self.phase if self.training else "evaluation")
        details = "; ".join(filter(None, (self.batch and f"batch of {self.batch}", amounts(self.error))))
        elsewhere = f" on rank {self.error.rank}" if hasattr(self.error, "rank") else ""
        headline = f"out of memory{elsewhere} in {phase} at step {self.step}"
        return f"{headline} ({details})" if details else headline


def clear_frames(error: BaseException) -> None:
    """Free the variables of the finished calls in this error's traceback, which stays readable."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        with suppress(RuntimeError):  # It is still running.
            frame.clear()
            frame.f_locals  # noqa: B018  A tracer has left a copy of them here, which reading it empties.


def drop_tracebacks(error: BaseException) -> None:
    """Remove the traceback from this error and from all that are chained to it."""
    pending: list[object] = [error]
    seen = set()
    while pending:
        link = pending.pop()
        if isinstance(link, BaseException) and id(link) not in seen:
            seen.add(id(link))
            link.__traceback__ = None
            pending += [link.__cause__, link.__context__, getattr(link, "inner_exception", None)]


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
            name, is_own = _name_of(code), is_users(code.co_filename)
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
        outside = [code for code in stack if not code.co_filename.startswith(_TORCH_AND_GUARD)] or stack
        advice = "That is a library's own code, so free other memory for it, or use a smaller batch."
        return cls(_name_of(outside[-1]), advice)


def _name_of(code: CodeType) -> str:
    name: str = getattr(code, "co_qualname", code.co_name)  # Python 3.10 knows no class name here.
    return f"`{name.rpartition('<locals>.')[2]}`"
