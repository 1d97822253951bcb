"""`LoopAdapter` says where a training loop that the user writes is, and saves it in one file.

It does not see the loop's loader or scheduler. Metric states return with the guard's own state, at the first
`backward`. After a stop in `run` they return as that state is loaded, and again at a `run` before any
`backward`, since a loop may reset them as it enters the epoch.
"""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from oomguard.diagnostics.journal import Journal
from oomguard.distributed.control_group import ControlGroup
from oomguard.distributed.ranks import NO_AGREEMENT
from oomguard.distributed.sharded import whole
from oomguard.engine.core import Core
from oomguard.errors import CannotRecover
from oomguard.patching import weakly
from oomguard.resume.adapter import Adapter
from oomguard.resume.cursor import Generators, storable
from oomguard.resume.files import LINEAGE_KEY, Label, Published, file_name, publish, save
from oomguard.resume.formats import pack_state
from oomguard.resume.points import NOT_BEGUN, Position, Weights

DEFAULT_FOLDER = "oomguard-checkpoints"
_METRICS_KEY = "metrics"


class GuardedCalls:
    """This context manager counts the nested calls of a guard, and records an error that leaves one.

    There is no batch boundary inside a call, as when an optimizer's closure calls `backward`.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal, self.depth = journal, 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.depth -= 1
        if error is not None:
            self._journal.died(error)


class LoopAdapter(Adapter):
    """This is the adapter of `Guard`, and the base for a framework whose users write the loop."""

    _sees_steps = False

    def __init__(self, core: Core, model: nn.Module, scaler: GradScaler | None = None) -> None:
        super().__init__(core.options.checkpoint_dir, core.options.host_limit, trains=False)
        self._core, self._model, self._scaler, self.journal = core, model, scaler, core.journal
        self.serve(core)
        self.in_call = GuardedCalls(core.journal)
        self._earlier_batches = 0  # Those of the run's earlier starts, which the core has not counted.
        self._stepped: set[int] = set()  # The ids of the optimizers that have stepped since the last batch.
        self._to_restore: Mapping[str, Any] = {}
        # A loop may step an optimizer by itself. A wrapper around one may have no hooks.
        hooked = [one for one in core.model_index.optimizers if hasattr(one, "_optimizer_step_post_hooks")]
        hooks = {id(one): one.register_step_post_hook(weakly(self._after_own_step)) for one in hooked}
        self._unhook = {key: weakref.finalize(self, hook.remove) for key, hook in hooks.items()}

    # The guard calls these.

    def state_dict(self) -> dict[str, Any]:
        """Return what the guard's state must hold for a resumed run to be known as the same run."""
        batches = self._batches_done()
        run = {"run": self._lineage.run, "latest": self._lineage.latest, "batches": batches}
        return {LINEAGE_KEY: run} if batches or self._directory else {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._load_lineage(saved)
        if LINEAGE_KEY in saved:
            self._earlier_batches = saved[LINEAGE_KEY]["batches"] - self._core.batches_trained
        self._to_restore = dict(enumerate(saved.get(_METRICS_KEY, ()))).get(self._ranks.rank, {})
        if self._stopped_in_evaluation():
            self.restore_metrics(self._to_restore)

    def before_training(self, batch: Any) -> None:
        """Call this inside `in_call`."""
        if self.in_call.depth == 1:
            with self._core.stopper.explainer:
                self._begin_batch(batch)
        self._stepped.clear()

    def before_evaluation(self, batch: Any) -> None:
        if not self.in_call.depth:
            if self._stopped_in_evaluation():
                own, self._to_restore = self._to_restore, {}
                self.restore_metrics(own)
            if self.trains:
                self.note(self._position(is_training=False))
                self._may_have_ended()
            self.check_host_in_evaluation(batch)

    def before_step(self, optimizer: Optimizer) -> None:
        """The guard sees this optimizer's steps, which a hook would slow down."""
        if unhook := self._unhook.pop(id(optimizer), None):
            unhook()

    def has_stepped(self, optimizer: Optimizer) -> None:
        self._stepped.add(id(optimizer))
        self._mark_step()
        self._may_have_ended()

    def _after_own_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and not self.in_call.depth:
            self._mark_step()

    def _mark_step(self) -> None:
        self._sees_steps = True
        if self._points is not None:
            self._points.has_stepped()

    def _may_have_ended(self) -> None:
        """A loop never says so, and its guard may live on."""
        if self._points is not None and self._stepped:
            self._points.let_go_of_buffers()

    def _begin_batch(self, batch: Any) -> None:
        if not self.trains or self._to_restore:
            self.trains = True
            # If the loop has left out that evaluation, it may have begun the next epoch. So a reset stands.
            self.restore_metrics({} if self._stopped_in_evaluation() else self._to_restore)
            self._to_restore = {}
        self.note(self._position(is_training=True))
        self.check_host(batch, self._batches_done())

    def _stopped_in_evaluation(self) -> bool:
        return not self._to_restore.get("is_training", True)

    def _position(self, is_training: bool) -> Position | None:
        if self._directory is False:
            return None
        random = Generators(self._core.model_index.device()).capture()
        trained, done = self._core.batches_trained, self._batches_done()

        def describe() -> dict[str, Any]:
            counts = {"batches_trained": trained, "batches_done": done}
            return counts | {"is_training": is_training, "random": storable(random)}

        weights = Weights.TRAINED if is_training else Weights.MAY_BE_SWAPPED
        return Position((done, is_training), len(self._stepped), describe, weights=weights)

    def _batches_done(self) -> int:
        return self._earlier_batches + self._core.batches_trained

    # The base class calls these.

    def model(self) -> nn.Module:
        return self._model

    def optimizers(self) -> Sequence[Optimizer]:
        return self._core.model_index.optimizers

    def step_number(self) -> int:
        return self._core.step_number()

    def _has_work_to_keep(self) -> bool:
        return self.trains or bool(self._directory)

    def _position_at_stop(self) -> Position | None:
        return None if self.trains or not self._directory else self._position(is_training=False)

    def _prepare_to_write(self) -> None:
        if self._ranks.has_peers and not self.trains:  # A rank that only evaluates stops alone.
            raise CannotRecover(NO_AGREEMENT)
        if not self._directory and not self._core.batches_trained:  # No work would be lost.
            raise CannotRecover(NOT_BEGUN)
        if self._batches_done() and not self.trains:  # Nor here, and the weights may be swapped ones.
            raise CannotRecover("the run has not trained since it was resumed")

    def _default_directory(self) -> str:
        return os.path.join(os.getcwd() if os.access(".", os.W_OK) else tempfile.gettempdir(), DEFAULT_FOLDER)

    def _write(self, directory: str, label: Label, record: dict[str, Any], group: ControlGroup) -> Published:
        name = file_name(record["ranks"][0]["batches_done"], ".pt")
        return publish(directory, name, label, partial(self._save, record | label.entry(), group), group)

    def _save(self, record: dict[str, Any], group: ControlGroup, path: Path) -> None:
        """The user's own code loads this file, so all that it needs is in the state dicts."""
        index, first = self._core.model_index, record["ranks"][0]
        buffers, *_ = [own.pop("buffers") for own in record["ranks"]]
        metrics = [
            {key: own.pop(key) for key in ("metrics", "counters")} | {"is_training": own["is_training"]}
            for own in record["ranks"]
        ]
        model = whole(index.model.state_dict())
        model.update((name, buffer) for name, buffer in buffers.items() if name in model)
        contents = record | {
            "model": model,
            "optimizers": [whole(optimizer.state_dict()) for optimizer in index.optimizers],
            "scaler": None if self._scaler is None else self._scaler.state_dict(),
            "guard": self._guard_state(first["batches_done"]) | {_METRICS_KEY: metrics},
            "batches_trained": first["batches_trained"],
            "batches_done": first["batches_done"],
        }
        if group.rank == 0:
            save(contents, path)

    def _guard_state(self, batches_done: int) -> dict[str, Any]:
        own = pack_state(self._core.journal.state_dict(), self._core.remedies_state())
        return own | {LINEAGE_KEY: self._lineage.entry()[LINEAGE_KEY] | {"batches": batches_done}}
