"""A guard's `state_dict()` is plain data with a format version, which this module packs and unpacks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

FORMAT = 2
_STATS = ("ooms", "micro_batch_size", "remedies", "skipped_batches")


def pack(journal: Mapping[str, Any], remedies: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": FORMAT, "stats": dict(journal), "remedies": dict(remedies)}


def unpack(state: Mapping[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Return the journal's state, and that of the remedies under "training" and "evaluation"."""
    if not isinstance(state, Mapping) or not state.keys() >= {"version", "stats", "remedies"}:
        raise ValueError(
            "This is not the state of an oomguard guard, which is what `state_dict()` returned. With "
            "Accelerate, register objects for checkpointing in the order in which they were saved."
        )
    if state["version"] not in (1, FORMAT):
        raise ValueError(
            f"The guard's state has format version {state['version']!r}, and this oomguard reads versions "
            f"1 to {FORMAT}. Upgrade oomguard."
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
