"""A checkpoint holds the framework's own state, and a record of how to get back to the restart point."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.diagnostics.journal import Journal
from oomguard.log import logger
from oomguard.objects import is_instance
from oomguard.resume.formats import RECORD_FORMAT, PendingStep, read_record
from oomguard.resume.randomness import without_global_states
from oomguard.tensors import parameters_of

# Names and restores the gradients that a record holds where its window cannot be repeated.


def trained(model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, Tensor]:
    """Return the model's parameters by name, and any others that the optimizers train by their index."""
    named: dict[int, tuple[str, Tensor]] = {id(p): (name, p) for name, p in model.named_parameters()}
    for which, optimizer in enumerate(optimizers):
        for index, parameter in enumerate(parameters_of(optimizer)):
            named.setdefault(id(parameter), (f"optimizers.{which}.{index}", parameter))
    return dict(named.values())


def restore_gradients(parameters: Mapping[str, Tensor], gradients: Mapping[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.grad = None
        if name in gradients:
            parameter.grad = _placed_like(parameter, gradients[name])


def whole(value: Any) -> Any:
    """Return `value` with every sharded tensor in it gathered on the host. All ranks must call this."""
    if isinstance(value, dict):
        return type(value)((key, whole(item)) for key, item in value.items())
    return value.full_tensor().cpu() if _is_sharded(value) else value


def _is_sharded(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def _placed_like(parameter: Any, gradient: Tensor) -> Any:
    if _is_sharded(parameter):
        distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
        return distribute(gradient, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return gradient.to(parameter.device)


_STATISTICS = "track_running_stats"  # A norm layer's, which Lightning freezes with its weights.


def make_record(
    ranks: Sequence[Mapping[str, Any]],
    world_size: int,
    gradients: Mapping[str, Tensor],
    reached: Sequence[int] | None,
    caveat: str | None,
    is_from_a_stop: bool,
) -> dict[str, Any]:
    """Build the record.

    Args:
        ranks: Each rank's position and small state, or only the writer's if the others did not give theirs.
        reached: The tick at which the framework's state was saved, if that is past the restart point.
        caveat: Why resuming from here will not be exact.
    """
    return {
        "version": RECORD_FORMAT,
        "ranks": list(ranks),
        "world_size": world_size,
        "gradients": dict(gradients),
        "unstepped": None,
        "reached": reached,
        "caveat": caveat,
        "is_from_a_stop": is_from_a_stop,
    }


class EarlyStop:
    """Follows a request to end the run early, which no framework's checkpoint holds.

    It stands after a restart if it was a verdict on the run's results, as early stopping's is. Any other may
    be about this start alone, as at a time limit, and a restart that obeyed it would never train again.
    """

    def __init__(self, limits: Callable[[], tuple[Any, ...]]) -> None:
        self._limits = limits
        self._request: dict[str, Any] | None = None

    def look(self, is_asked: bool, is_verdict: bool) -> dict[str, Any] | None:
        """Return the request for the record. `is_verdict` says what it is if it is new since last time."""
        new = {"limits": self._limits(), "is_verdict": is_verdict} if is_asked else None
        self._request = new and (self._request or new)
        return self._request

    def resume(self, resumption: Resumption) -> bool:
        """Whether it stands. A stop has only interrupted the ending, but other limits ask for more work."""
        request = resumption.first.get("ending")
        if request and request["limits"] == self._limits():
            self._request = request if request["is_verdict"] or resumption.is_from_a_stop else None
        return self._request is not None


class Freezing:
    """Follows which parts of the model are frozen, which a callback may change and no checkpoint holds.

    Only changes since training began are saved, so a script that starts with other parts frozen keeps that.
    """

    def __init__(self, model: nn.Module) -> None:
        norms = {name: one for name, one in model.named_modules() if _STATISTICS in vars(one)}
        self._owners: dict[str, Any] = dict(model.named_parameters()) | norms
        self._switches = [_STATISTICS if name in norms else "requires_grad" for name in self._owners]
        self._at_start = self._read()

    def changes(self) -> dict[str, bool]:
        if (now := self._read()) == self._at_start:
            return {}
        return {
            name: is_on
            for name, is_on, was_on in zip(self._owners, now, self._at_start, strict=True)
            if is_on != was_on
        }

    def restore(self, changes: Mapping[str, bool]) -> None:
        for (name, owner), switch in zip(self._owners.items(), self._switches, strict=True):
            if name in changes:
                setattr(owner, switch, changes[name])

    def _read(self) -> list[bool]:
        return list(map(getattr, self._owners.values(), self._switches))


class Resumption:
    """Restores what a checkpoint's record holds. `journal` is the guard's, if there is a guard.

    Attributes:
        own, first: This rank's part of the record, and that of the first rank.
    """

    def __init__(self, stored: Mapping[str, Any], rank: int, count: int, journal: Journal | None) -> None:
        record = read_record(stored)
        self._journal, self._unstepped, self._gradients = journal, record["unstepped"], record["gradients"]
        self.is_from_a_stop: bool = record["is_from_a_stop"]
        self.reached: tuple[int, ...] | None = record["reached"] and tuple(record["reached"])
        ranks = record["ranks"]
        self.first: Mapping[str, Any] = ranks[0]
        self.own: Mapping[str, Any] = ranks[rank % len(ranks)]
        if rank >= len(ranks):  # Two ranks must neither draw the same numbers nor count the same samples.
            self.own = without_global_states({key: one for key, one in self.own.items() if key != "metrics"})
        self._caveats = [record["caveat"]]
        if record["world_size"] != count:
            self._caveats.append(
                f"the run stopped with {record['world_size']} ranks, and goes on with {count}."
            )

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
        restore = partial(restore_gradients, trained(model, optimizers), self._gradients)
        self._gradients = {}
        if self._unstepped is not None:
            return PendingStep(model, optimizers[self._unstepped], restore)
        restore()
        return None


def file_name(step: int, ending: str) -> str:
    return f"oomguard-step{step}{ending}"


def save(contents: Any, path: Path) -> None:
    """Write with no copy in memory. A file object makes a full disk raise the system's own error."""
    with path.open("wb") as file:
        torch.save(contents, file)
