"""Reads all that any release has stored: a guard's `state_dict()`, and the record in a checkpoint.

Both are plain data with a format version. The rest of the package sees only today's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

STATE_FORMAT = 2
RECORD_FORMAT = 2
_STATS = ("ooms", "micro_batch_size", "remedies", "skipped_batches")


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


def read_record(record: Mapping[str, Any]) -> Mapping[str, Any]:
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


class PendingStep:
    """An optimizer step that failed before the stop, which a record of format 1 may hold.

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
