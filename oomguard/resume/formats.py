"""This module writes and reads what a guard stores: its `state_dict()`, and the record in a checkpoint.

The record says how to get from the framework's own saved state back to the restart point. Both are plain data
with a format version. Every released format is read, and the rest of the package sees only today's.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.diagnostics.journal import Journal
from oomguard.distributed.saving import own_part
from oomguard.distributed.sharded import placed_like
from oomguard.log import logger
from oomguard.tensors import parameters_of

STATE_FORMAT = 2
RECORD_FORMAT = 2
_STATS = ("ooms", "micro_batch_size", "remedies", "skipped_batches")


def is_loadable(value: Any) -> bool:
    """Anything that is not plain data would make the whole checkpoint unsafe to load."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        torch.load(file, weights_only=True, map_location="meta")
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


def pack_state(journal: Mapping[str, Any], remedies: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": STATE_FORMAT, "stats": dict(journal), "remedies": dict(remedies)}


def read_state(state: Mapping[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Return the journal's state, and that of the remedies under "training" and "evaluation"."""
    if not isinstance(state, Mapping) or not state.keys() >= {"version", "stats", "remedies"}:
        raise ValueError(
            "This is not the state of an oomguard guard, which is what `state_dict()` returned. With "
            "Accelerate, register objects for checkpointing in the order in which they were saved."
        )
    if state["version"] not in (1, STATE_FORMAT):
        raise ValueError(
            f"The guard's state has format version {state['version']!r}, and this oomguard reads versions "
            f"1 to {STATE_FORMAT}. Upgrade oomguard."
        )
    is_old = state["version"] == 1
    _require(state["stats"], "stats", *_STATS, "inexact" if is_old else "caveats")
    for kind, learned in state["remedies"].items():
        _require(learned, f"remedies.{kind}", "fits", "fails")
    return _with_caveats(state["stats"]) if is_old else state["stats"], state["remedies"]


def _require(part: Any, name: str, *keys: str) -> None:
    if missing := [key for key in keys if not isinstance(part, Mapping) or key not in part]:
        raise ValueError(
            f"The guard's state is incomplete: it lacks `{name}.{missing[0]}`. Nothing was loaded. Load all "
            "that `state_dict()` returned, or go on without it, and the guard learns its sizes again."
        )


def _with_caveats(stats: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 kept only the reasons why a run was inexact."""
    return {**stats, "caveats": [{"level": "inexact", "text": reason} for reason in stats["inexact"]]}


def pack_record(
    parts: Sequence[Mapping[str, Any]],
    world_size: int,
    gradients: Mapping[str, Tensor],
    reached: Sequence[int] | None,
    caveat: str | None,
    is_from_a_stop: bool,
) -> dict[str, Any]:
    """Build the record.

    Args:
        parts: Each rank's position and small state, or only the writer's if the others did not give theirs.
        gradients: By their names in `trained_by_name`, where the window cannot be repeated.
        reached: The tick at which the framework's state was saved, if that is past the restart point.
        caveat: Why resuming from here will not be exact.
    """
    return {
        "version": RECORD_FORMAT,
        "ranks": list(parts),
        "world_size": world_size,
        "gradients": dict(gradients),
        "unstepped": None,
        "reached": reached,
        "caveat": caveat,
        "is_from_a_stop": is_from_a_stop,
    }


def trained_by_name(model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """Return the model's parameters by name, and any others that the optimizers train by their index."""
    named: dict[int, tuple[str, Tensor]] = {id(p): (name, p) for name, p in model.named_parameters()}
    for which, optimizer in enumerate(optimizers):
        for index, parameter in enumerate(parameters_of(optimizer)):
            named.setdefault(id(parameter), (f"optimizers.{which}.{index}", parameter))
    return dict(named.values())


def _upgraded(record: Mapping[str, Any]) -> Mapping[str, Any]:
    if record.get("version") not in (1, RECORD_FORMAT):
        raise ValueError(
            f"The checkpoint's place in its epoch has format version {record.get('version')!r}, and this "
            f"oomguard reads versions 1 to {RECORD_FORMAT}. Upgrade oomguard."
        )
    if record["version"] == RECORD_FORMAT:
        return record
    ranks = [_part_of_format_1(record, own) for own in record["ranks"]]
    return {**record, "ranks": ranks, "world_size": len(ranks), "reached": None, "is_from_a_stop": True}


def _part_of_format_1(record: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each framework had its own way to say where the run was."""
    if "redo_batch" in own:  # Lightning.
        stage = own.get("edge") or ("batch" if own["redo_batch"] else "validation")
        # The sums of `self.log` hold the batch of a pending step already.
        return {
            **own,
            "stage": stage,
            "loop": {**own["loop"], "holds_first": record["unstepped"] is not None},
        }
    if "is_at_batch" in own:  # The Transformers Trainer.
        return {**own, "stage": "training_step" if own["is_at_batch"] else "window"}
    if "place" in record:  # Accelerate.
        return {
            **own,
            **{key: record[key] for key in ("batches_trained", "place", "epoch", "done", "window")},
        }
    return own


class Resumption:
    """This restores what a checkpoint's record holds. `journal` is the guard's, if there is a guard.

    Attributes:
        own, first: This rank's part of the record, and that of the first rank.
    """

    def __init__(self, stored: Mapping[str, Any], rank: int, count: int, journal: Journal | None) -> None:
        record = _upgraded(stored)
        self._journal, self._unstepped, self._gradients = journal, record["unstepped"], record["gradients"]
        self.is_from_a_stop: bool = record["is_from_a_stop"]
        self.reached: tuple[int, ...] | None = record["reached"] and tuple(record["reached"])
        self.first: Mapping[str, Any] = record["ranks"][0]
        self.own = own_part(record["ranks"], rank)
        self._caveats = [record["caveat"]]
        if (saved := record["world_size"]) != count:
            self._caveats.append(f"the run stopped with {saved} ranks, and goes on with {count}.")

    def warn_inexact(self, why: str) -> None:
        logger.warning(f"oomguard: the resumed run differs from one that never stopped: {why}")
        if self._journal is not None:
            self._journal.resumed_inexactly(why)

    def restore(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> PendingStep | None:
        """Restore the buffers and gradients, or return a `PendingStep`. Close that after its batch."""
        for caveat in filter(None, self._caveats):
            self.warn_inexact(caveat)
        for name, buffer in model.named_buffers(remove_duplicate=False):
            if (then := self.own.get("buffers", {}).get(name)) is not None:
                buffer.data = buffer.data.copy_(then) if buffer.shape == then.shape else then.to(buffer)
        restore = partial(_restore_gradients, trained_by_name(model, optimizers), self._gradients)
        self._gradients = {}
        if self._unstepped is not None:
            return PendingStep(model, optimizers[self._unstepped], restore)
        restore()
        return None


def _restore_gradients(parameters: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.grad = None
        if name in gradients:
            parameter.grad = placed_like(parameter, gradients[name])


class PendingStep:
    """This is an optimizer step that failed before the stop, which a record of format 1 may hold.

    Its batch runs again, so that hooks and logs see it. Just before the update, the gradients and the
    buffers are replaced by the saved ones, which include that batch already.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, restore: Callable[[], None]) -> None:
        self._model, self._restore = model, restore
        self._buffers = {name: buffer.to("cpu", copy=True) for name, buffer in model.named_buffers()}
        self._hook = optimizer.register_step_pre_hook(self._before_step)
        self._pending = True

    def close(self) -> None:
        self._hook.remove()

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            self._restore_once()
            return None

        def then_restore() -> Any:
            loss = closure()
            self._restore_once()
            return loss

        return args[:1], kwargs | {"closure": then_restore}

    @torch.no_grad()
    def _restore_once(self) -> None:
        if self._pending:
            self._pending = False
            self._restore()
            for name, buffer in self._model.named_buffers():
                if name in self._buffers and self._buffers[name].shape == buffer.shape:
                    buffer.copy_(self._buffers[name])
