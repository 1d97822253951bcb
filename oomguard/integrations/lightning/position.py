"""This module records where in its epoch a `fit` is, and returns a resumed run to that position."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import itemgetter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from oomguard.integrations.lightning.internals.fit_loop import FitLoop
from oomguard.introspection.tensors import is_dense
from oomguard.memory.host_tensors import host_copy
from oomguard.resuming.checkpoint import Resumption
from oomguard.resuming.cursor import Cursor
from oomguard.resuming.gradients import PendingStep
from oomguard.resuming.randomness import Generators, States, storable
from oomguard.resuming.seeking import is_stateful

_RELOADED = ("lr_schedulers", "callbacks")


class EpochPosition:
    """This class tracks the training loader's position in the epoch, and restores it from a checkpoint.

    Args:
        follows: Whether a checkpoint may be asked for. If not, the loader is left alone.
        patches: The stack that undoes this class's patches when the run ends.
    """

    def __init__(self, trainer: Any, follows: bool, patches: ExitStack) -> None:
        self._trainer, self._loop, self._patches = trainer, FitLoop(trainer), patches
        self._cursor: Cursor | None = None
        self._before_hooks: States = {}  # Of validation, or of an epoch's start or end. These run again.
        self._resumption: Resumption | None = None
        self._checkpoint: Mapping[str, Any] = {}
        self.pending_step: PendingStep | None = None
        patches.callback(self.batch_ended)
        if follows:
            patches.enter_context(self._loop.reading_through(self._follow))

    def describe(self, redo_batch: bool, may_sync: bool = True) -> Callable[[], dict[str, Any]]:
        """Note this rank's position, at the batch in use or just after it. Call the result for the data."""
        assert self._cursor is not None
        cursor, loop = self._cursor, self._loop
        edge = loop.edge
        epoch_is_over = edge == "end" or (edge is None and loop.is_last_batch and not redo_batch)
        # Nothing is to be gained from reading a whole epoch again, unless the loader keeps a state.
        needs_loader = edge != "start" and (not epoch_is_over or any(map(is_stateful, cursor.loaders)))
        random = self._before_hooks if self._trainer.validating or edge else cursor.generators.capture()
        bookmark = cursor.bookmark_later(cursor.fetched - 1 - loop.prefetched) if needs_loader else None
        unsaved = loop.unsaved(epoch_is_over, may_sync)
        return lambda: {
            "edge": edge,
            "redo_batch": redo_batch,
            "bookmark": None if bookmark is None else bookmark(),
            "random": storable(random),
            "loop": unsaved,
        }

    def load(self, checkpoint: dict[str, Any], resumption: Resumption) -> None:
        self._resumption = resumption
        self._checkpoint = {key: checkpoint[key] for key in _RELOADED}
        if resumption.own and resumption.own.get("edge") != "start":
            self._loop.drop_loader_states(checkpoint)

    def training_starts(self) -> None:
        resumption, checkpoint = self._resumption, self._checkpoint
        self._resumption, self._checkpoint = None, {}
        if resumption is None:
            return
        if not resumption.own:
            resumption.restore(self._trainer.lightning_module, self._trainer.optimizers)
            return
        # The hooks at the epoch's start run again, because they may set things that no checkpoint holds.
        # Their changes to what the checkpoint does hold are undone, since it includes them already.
        undo_hooks, edge = ExitStack(), resumption.own.get("edge")
        if edge == "start":
            self._restore_random(resumption)
        else:
            undo_hooks.callback(self._loop.reload, checkpoint)
            undo_hooks.enter_context(_unchanged(self._trainer.lightning_module, self._trainer.optimizers))

        def resume() -> None:
            undo_hooks.close()
            self._resume(resumption)

        self._patches.enter_context(self._loop.restarting(resume, edge))

    def batch_ended(self) -> None:
        if self.pending_step is not None:
            self.pending_step.close()
            self.pending_step = None

    def _resume(self, resumption: Resumption) -> None:
        own = resumption.own
        self.pending_step = resumption.restore(self._trainer.lightning_module, self._trainer.optimizers)
        self._loop.restore(own["loop"])
        self._patches.enter_context(self._loop.continuing_sums(own["loop"], self.pending_step is not None))
        self._open_loader(resumption)
        if not own["redo_batch"] and own.get("edge") != "start":
            self._restore_random(resumption)
            if own.get("edge") is None:
                self._loop.finish_batch()

    def _restore_random(self, resumption: Resumption) -> None:
        Generators(self._trainer.strategy.root_device, self._loop.loaders).restore(resumption.own["random"])

    def _open_loader(self, resumption: Resumption) -> None:
        bookmark = resumption.own["bookmark"]

        def follow_from_bookmark(loader: Any) -> Any:
            followed = self._follow(loader)
            if bookmark is not None:
                followed.cursor.go_to(bookmark, resumption.warn_inexact)
            return followed

        drop_first = bookmark is not None and not resumption.own["redo_batch"]
        self._loop.open_loader(follow_from_bookmark, drop_first)

    def _follow(self, loader: Any) -> Any:
        kept = 2 if self._loop.may_prefetch(loader) else 1
        device = self._trainer.strategy.root_device
        # A combined loader yields each batch with its index, and with that of its loader.
        self._cursor = Cursor(loader.flattened, lambda: map(itemgetter(0), loader), device, kept)
        waits = self._resumption is not None and bool(self._resumption.own)
        return _TrackedLoader(loader, self._cursor, waits)

    def note_rng_state(self) -> None:
        """Call this before validation, and before the hooks at an epoch's start and end."""
        if self._cursor is not None:
            self._before_hooks = self._cursor.generators.capture()


@contextmanager
def _unchanged(model: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Restore the weights and the optimizers' settings afterwards, from copies in host memory."""
    tensors = {name: value for name, value in model.state_dict().items() if type(value) is Tensor}
    before = {name: host_copy(tensor) for name, tensor in tensors.items() if is_dense(tensor)}
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    settings = [{key: group[key] for key in group.keys() - {"params"}} for group in groups]
    yield
    for name, tensor in model.state_dict().items():
        if name in before and before[name].shape == tensor.shape:
            tensor.copy_(before[name])
    for group, setting in zip(groups, settings, strict=True):
        group.update(setting)


class _TrackedLoader:
    """This wrapper makes Lightning's fetcher read the combined loader through a cursor.

    With `waits` it yields nothing, because Lightning opens the loader before the resumed epoch begins.
    """

    def __init__(self, loader: Any, cursor: Cursor, waits: bool) -> None:
        self._loader, self.cursor, self._waits = loader, cursor, waits

    def __iter__(self) -> Iterator[Any]:
        if self._waits:
            iter(self._loader)  # A combined loader has no length until it is opened.
            return iter(())
        return map(self._with_indices, self.cursor.open())

    def __len__(self) -> int:
        return len(self._loader)

    def reset(self) -> None:
        self.cursor.release()
        self._loader.reset()

    def _with_indices(self, batch: Any) -> tuple[Any, int, int]:
        return batch, self.cursor.fetched - 1, 0
