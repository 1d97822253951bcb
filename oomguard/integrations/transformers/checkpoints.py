"""This module adds the guard's state and record to the Trainer's checkpoints, and writes one at a stop.

A resumed Trainer skips to the start of the open window by itself. But it leaves out the hooks, logging and
evaluation that follow a step or an epoch, so those that were still to come are run here.
"""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from transformers.trainer_callback import ExportableState

from oomguard.diagnostics.journal import Journal
from oomguard.distributed.control_group import ControlGroup
from oomguard.errors import CannotRecover
from oomguard.guard import BaseGuard
from oomguard.integrations.accelerate.guard import inner_optimizer
from oomguard.integrations.runs import EarlyStop
from oomguard.integrations.transformers.internals import Progress, TrainerInternals
from oomguard.options import Options
from oomguard.patching import patched, routed
from oomguard.resume.adapter import Adapter
from oomguard.resume.cursor import Generators, States, open_once, storable, was_opened, with_new_containers
from oomguard.resume.files import RECORD_FILE, TRAINERS_STATE_FILE, Label, Published, publish, save
from oomguard.resume.formats import Resumption
from oomguard.resume.points import Position, Weights
from oomguard.tensors import total_bytes

# What is still to come at each place, in their order after an optimizer step.
_STAGES = (
    "step_end",  # The callbacks at the step's end.
    "step_report",  # The logging, evaluation and saving that they have asked for.
    "step_done",  # The epoch's end, if that was its last step.
    "epoch_report",
    "epoch_done",
    "window",  # The fetch of the next step's batches.
)
_REPORTS = ("should_log", "should_evaluate", "should_save")
_RECORD = "window"
_NOT_WANTED = 'save_strategy is "no" and no checkpoint_dir is set'


def is_users_hook(hook: object) -> bool:
    return not str(getattr(hook, "__module__", "")).startswith(("transformers.", "oomguard."))


class _Epoch(NamedTuple):
    """This is the epoch in which the next step is made."""

    number: int
    first_step: int
    length: int  # In steps, or 0 if it is the whole run's, as for a stream.


class TrainPosition:
    """This notes each place at which one call of `train` could resume, and returns it to one."""

    def __init__(self, trainer: Any, adapter: Adapter) -> None:
        self._trainer, self._adapter, self._internals = trainer, adapter, TrainerInternals(trainer)
        self.resumption: Resumption | None = None
        self._random: States | None = None  # For the place at which the Trainer restores its own.
        self._epoch_has_ended = self._is_open = self._is_judging = self._has_step_hooks = False
        self._ending = EarlyStop(lambda: (trainer.state.max_steps,))
        self._leaves_epoch = False  # Whether the resumed epoch has only its end to come.
        self._patches = ExitStack()
        self._device: torch.device = trainer.args.device
        self._epoch: _Epoch | None = None  # None if the Trainer does not say.
        self._opening: States = {}  # In which that epoch's loader was opened.
        self._idle_workers: set[str] = set()  # Those that had drawn their seed before the restart.

    @contextmanager
    def following(self) -> Iterator[None]:
        handler = self._trainer.callback_handler
        with self._patches as patches:
            patches.enter_context(routed(handler, "on_train_begin", self._train_begins))
            patches.enter_context(routed(self._trainer, "get_batch_samples", self._window_begins))
            hooks = (getattr(type(callback), "on_step_end", None) for callback in handler.callbacks)
            self._has_step_hooks = any(map(is_users_hook, hooks))
            if self._has_step_hooks:
                patches.enter_context(routed(handler, "on_step_end", self._step_ends))
            patches.enter_context(self._internals.reporting_through(self._report))
            patches.enter_context(routed(handler, "on_epoch_end", self._epoch_ends))
            patches.enter_context(self._internals.loading_rng_state_through(self._load_rng_state))
            patches.enter_context(routed(self._trainer, "get_eval_dataloader", self._evaluation_begins))
            yield

    def start(self, length: int, reckoned: Progress) -> Progress:
        """The Trainer divides its steps by `length`, which is wrong once an epoch has ended before that."""
        state, (number, steps) = self._trainer.state, reckoned
        known = 0 if length == state.max_steps else length
        saved = self.resumption and self.resumption.first.get("epoch")
        if saved and (epoch := _Epoch(*saved)).length == known and not self._trainer.args.ignore_data_skip:
            epochs, steps = divmod(state.global_step - epoch.first_step, length)
            number = epoch.number + epochs
        self._epoch = _Epoch(number, state.global_step - steps, known)
        return number, steps

    def before_training_step(self) -> None:
        if self.resumption is not None:
            if self.resumption.own["stage"] == "training_step":
                self._generators().restore(self.resumption.own["random"])
            self.resumption = None

    def of_a_save(self) -> Position:
        position = self._describe("epoch_done" if self._epoch_has_ended else "step_done")
        self._is_judging = False  # To stop upon a save is to pause.
        return position

    def _window_begins(self, fetch: Callable[..., Any], *args: Any) -> Any:
        if not self._is_open:
            self._epoch_opens()
        self._is_open, self._epoch_has_ended = True, False
        if self._leaves_epoch:  # The Trainer would make a step before it looked at its `control`.
            self._leaves_epoch, self._trainer.control.should_epoch_stop = False, True
            return [], None
        self._adapter.note(self._describe("window"))
        return fetch(*args)

    def _epoch_opens(self) -> None:
        if self.resumption is None or self._epoch_has_ended:
            self._adapter.find_metrics()
        else:
            self._adapter.restore_metrics(self.resumption.own)  # `on_epoch_begin` may have reset them.
        if self.resumption is not None and self._random is not None:
            # The Trainer is about to skip batches, with a loader of its own. Their order may be drawn.
            self._generators().restore(self.resumption.own.get("opening", {}))
        else:
            self._start_workers("train")
        self._opening = self._generators().capture()

    def _evaluation_begins(self, get_loader: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loader = get_loader(*args, **kwargs)
        self._start_workers("eval")
        return loader

    def _step_ends(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._adapter.note(self._describe("step_end"))
        return call(*args, **kwargs)

    def _report(self, report: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._look_for_ending()
        if any(getattr(self._trainer.control, request) for request in _REPORTS):
            stage = "epoch_report" if self._epoch_has_ended else "step_report"
            self._adapter.note(self._describe(stage, self._internals.figures_in(args, kwargs)))
        with patched(self, "_is_judging", True):
            report(*args, **kwargs)
            self._look_for_ending()

    def _epoch_ends(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._adapter.note(self._describe("step_done"))
        self._epoch_has_ended, self._is_open = True, False
        # A run that stops here may be given more steps, and then goes on within this epoch.
        if self._has_begun_epoch() and not self._trainer.control.should_training_stop:
            assert self._epoch is not None
            self._epoch = _Epoch(self._epoch.number + 1, self._trainer.state.global_step, self._epoch.length)
        return call(*args, **kwargs)

    def _describe(self, stage: str, figures: Mapping[str, Any] = {}) -> Position:
        # Until the Trainer restores its RNG state, after it has skipped the batches, it has another.
        random = self._random or self._generators().capture()
        loss = self._internals.unlogged_loss(self._adapter.count_oom)
        control, state = self._trainer.control, self._trainer.state
        loaders = self._internals.persistent_loaders()
        data = {
            "stage": stage,
            "epoch": self._epoch and tuple(self._epoch),
            "workers": sorted(
                self._idle_workers.union(name for name in loaders if was_opened(loaders[name]))
            ),
            "loss": loss,
            "logs": len(state.log_history),
            "totals": (state.num_input_tokens_seen, state.total_flos, self._trainer.current_flos),
            "requests": {name: getattr(control, name) for name in _REPORTS},
            "leaves_epoch": control.should_epoch_stop and stage != "window",
            "ending": None if stage == "window" else self._look_for_ending(),
        }
        # The Trainer asks only that these states can be written as JSON.
        stateful = self._stateful().items()
        states = {key: with_new_containers(one.state().get("attributes", {})) for key, one in stateful}
        tick = (self._trainer.state.global_step, _STAGES.index(stage))
        drawn = {"random": random, "opening": self._opening}

        def describe() -> dict[str, Any]:
            numbers = {name: float(one) for name, one in figures.items() if one is not None}
            return {**data, **storable(drawn), "callbacks": json.dumps(states), "figures": numbers}

        return Position(tick, 1, describe, weights=self._weights_at(stage))

    def _weights_at(self, stage: str) -> Weights:
        if stage == "step_report" and not self._has_step_hooks:
            return Weights.BEFORE_SWAP
        if stage == "step_end":
            return Weights.STEPPED
        return Weights.MAY_BE_SWAPPED if "report" in stage else Weights.TRAINED

    def _has_begun_epoch(self) -> bool:
        return self._epoch is not None and self._trainer.state.global_step > self._epoch.first_step

    def _look_for_ending(self) -> dict[str, Any] | None:
        return self._ending.look(self._trainer.control.should_training_stop, lambda: self._is_judging)

    def _stateful(self) -> dict[str, Any]:
        """Return the callbacks that export a state, by class and number. A resume may change their order."""
        found: dict[str, Any] = {}
        for one in self._trainer.callback_handler.callbacks:
            if isinstance(one, ExportableState):
                number = sum(type(other) is type(one) for other in found.values())
                found[f"{type(one).__name__} {number}"] = one
        return found

    # Resuming.

    def _train_begins(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        trainer.control = call(*args, **kwargs)
        self._adapter.follow_freezing(trainer.model)
        if self.resumption is not None:
            own = self.resumption.own
            self._adapter.return_to(self.resumption)
            self._adapter.restore_metrics(own)
            self._restore_callbacks(own)
            self._opening, self._idle_workers = own.get("opening", {}), set(own.get("workers", ()))
            if own.get("loss") is not None:
                self._internals.restore_unlogged_loss(*own["loss"])
            self._generators().restore(own["random"])
            control, state = trainer.control, trainer.state
            earlier = state.log_history[: own.get("logs")]
            # The rest is logged again, except a loss whose sum the Trainer hides.
            later = state.log_history[len(earlier) :] if own.get("loss") is None else []
            state.log_history = earlier + [row for row in later if "loss" in row]
            if "totals" in own:
                state.num_input_tokens_seen, state.total_flos, trainer.current_flos = own["totals"]
            control.should_training_stop |= self._ending.resume(self.resumption)
            control.should_training_stop |= state.global_step >= state.max_steps
            control.should_epoch_stop = own.get("leaves_epoch", False)
            if own["stage"] in _STAGES[:-1]:
                self._finish(own, _STAGES.index(own["stage"]))
            self._random = self._generators().capture()
            self._obey_control()
            if trainer.args.eval_on_start:  # The run has had it.
                self._patches.enter_context(self._internals.without_next_evaluation())
        return trainer.control

    def _restore_callbacks(self, own: Mapping[str, Any]) -> None:
        """Even if the Trainer is told to, it restores only their state at the save, which may be later."""
        states = json.loads(own.get("callbacks", "{}"))
        for key, callback in self._stateful().items():
            for name, value in states.get(key, {}).items():
                setattr(callback, name, value)

    def _obey_control(self) -> None:
        control, handler = self._trainer.control, self._trainer.callback_handler
        self._leaves_epoch = control.should_training_stop or (
            control.should_epoch_stop and not self._epoch_has_ended
        )
        if control.should_training_stop and self._epoch_has_ended:  # The Trainer would begin another.
            self._patches.enter_context(self._internals.without_epochs())
            for hook in ("on_epoch_begin", "on_epoch_end"):
                self._patches.enter_context(patched(handler, hook, lambda *_, **__: control))

    def _finish(self, own: Mapping[str, Any], stage: int) -> None:
        trainer, handler, state = self._trainer, self._trainer.callback_handler, self._trainer.state
        epoch, is_last_step = math.ceil(state.epoch) - 1, state.epoch == int(state.epoch)
        vars(trainer.control).update(
            own["requests"] if "report" in _STAGES[stage] else dict.fromkeys(_REPORTS, False)
        )
        if stage == _STAGES.index("step_end"):
            trainer.control = handler.on_step_end(trainer.args, state, trainer.control)
        self._epoch_has_ended = stage > _STAGES.index("step_done")
        self._internals.report(epoch, **own.get("figures", {}))
        if is_last_step and not self._epoch_has_ended and not self._has_begun_epoch():
            trainer.control = handler.on_epoch_end(trainer.args, state, trainer.control)
            self._internals.report(epoch)

    def _load_rng_state(self, load: Callable[..., None], *args: Any) -> None:
        random, self._random = self._random, None
        if random is not None and self._epoch_has_ended:
            return  # The state is right already, and `on_epoch_begin` may have drawn from it since.
        load(*args)
        self._generators().restore(random or {})

    def _start_workers(self, kind: str) -> None:
        for name, loader in self._internals.persistent_loaders().items():
            if name in self._idle_workers and name.startswith(kind):
                self._idle_workers.remove(name)
                open_once(loader, self._device)

    def _generators(self) -> Generators:
        return Generators(self._device)


class TrainerAdapter(Adapter):
    """A checkpoint is one of the Trainer's own with one more file, which is written last.

    In `output_dir`, `save_total_limit` deletes a stop's checkpoint like any other.
    """

    def __init__(
        self, trainer: Any, guard: BaseGuard, journal: Journal, options: Options, trains: bool
    ) -> None:
        super().__init__(options.checkpoint_dir, options.host_limit, trains)
        self._trainer, self._guard, self.journal = trainer, guard, journal
        self._internals, self._position = TrainerInternals(trainer), TrainPosition(trainer, self)
        self._loaded: dict[str, Any] | None = None  # The guard's state in the checkpoint that is resumed.
        self._latest: tuple[str, object] | None = None  # The newest ordinary checkpoint, and its place.
        self._not_loaded: list[str] = []  # Why some of its weights are missing.
        self._batches, self._is_writing = 0, False

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            closing(self),
            self._position.following(),
            self._internals.saving_through(self._save),
            self._internals.starting_at(self._start),
            self._internals.loading_renamed_weights(self._not_loaded.append),
            self._internals.after_loading(self._load),
        ):
            yield

    def before_training(self, batch: Any) -> None:
        self._position.before_training_step()
        self._batches += 1
        self.check_host(batch, self._batches)

    # The base class calls these.

    def model(self) -> nn.Module:
        model: nn.Module = self._trainer.model_wrapped if self.trains else self._trainer.model
        return model

    def optimizers(self) -> Sequence[Optimizer]:
        return [inner_optimizer(self._trainer.optimizer)]

    def step_number(self) -> int:
        return int(self._trainer.state.global_step)

    def _users_objects(self) -> Mapping[str, object]:
        callbacks = (one for one in self._trainer.callback_handler.callbacks if is_users_hook(type(one)))
        return {type(one).__name__: one for one in callbacks}

    def loaders(self) -> list[Any]:
        handler = self._trainer.callback_handler
        return [one for one in (handler.train_dataloader, handler.eval_dataloader) if one is not None]

    def bytes_to_save(self) -> int:
        """safetensors copies all the weights that it saves at once."""
        return total_bytes(one for one in self.model().parameters() if one.requires_grad)

    def _default_directory(self) -> str:
        if self._trainer.args.save_strategy == "no":
            raise CannotRecover(_NOT_WANTED)
        return self._internals.output_directory()

    def _write(self, directory: str, label: Label, record: dict[str, Any], group: ControlGroup) -> Published:
        entries = self._lineage.entry() | label.entry() | {_RECORD: record}
        with self._internals.saving_alone() if self._ranks.is_saving_alone else nullcontext():
            if self._latest != (path := os.path.abspath(self._path_in(directory)), self._place()):
                return publish(
                    directory, os.path.basename(path), label, partial(self._save_whole, entries), group
                )
            # The ranks wait for each other, or the launcher would end the writer when another raises.
            group.together(partial(self._write_state, path, entries))  # That is all that has changed.
        return Published(path)

    def _save_whole(self, entries: dict[str, Any], path: Path) -> None:
        self._trainer.model.zero_grad()  # Gradients are not saved, and saving may need the room.
        with patched(self, "_is_writing", True):
            self._internals.save_checkpoint(str(path.parent))
        if self._ranks.is_saving_alone and not any(path.rglob("*model*")):
            raise CannotRecover("the Trainer saved no weights on this rank, and the first is in a step")
        self._write_state(str(path), entries)

    def _save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._is_writing or self._trainer.args.save_only_model:
            return original(*args, **kwargs)
        directory, is_writer = self._internals.output_directory(), self._trainer.args.should_save
        path = self._path_in(directory)
        for name in (RECORD_FILE, TRAINERS_STATE_FILE) if is_writer else ():
            Path(path, name).unlink(missing_ok=True)  # An earlier start's folder is not whole meanwhile.
        original(*args, **kwargs)
        entries, record = self._entries_for_save(self._position.of_a_save, [directory], is_writer)
        self._latest = os.path.abspath(path), self._place()
        if os.path.isdir(path):  # A subclass may save elsewhere.
            self._write_state(path, entries | {_RECORD: record})

    def _write_state(self, checkpoint: str, entries: dict[str, Any]) -> None:
        """The state has a file of its own, which a Trainer without a guard never opens."""
        if self._trainer.args.should_save:
            draft = Path(checkpoint, f".{RECORD_FILE}.{self._trainer.args.process_index}")
            save(self._guard.state_dict() | entries, draft)
            try:
                draft.replace(draft.with_name(RECORD_FILE))
            except OSError:  # A mounted bucket cannot rename.
                shutil.copyfile(draft, draft.with_name(RECORD_FILE))

    def _start(self, checkpoint: str | None, length: int, reckoned: Progress) -> Progress:
        if checkpoint is not None:
            self._read(checkpoint)
        return self._position.start(length, reckoned)

    def _load(self, checkpoint: str) -> None:
        self.resumed_from = self.resumed_from or str(checkpoint)
        if state := self._read(checkpoint):
            self._guard.load_state_dict(state)
            self._load_lineage(state)
        if self._not_loaded and self._position.resumption is not None:
            self._position.resumption.warn_inexact(self._not_loaded.pop())

    def _read(self, checkpoint: str) -> dict[str, Any]:
        """Return the guard's state, and hand the record to the position. The file is read once."""
        if self._loaded is None:
            path, args = Path(checkpoint, RECORD_FILE), self._trainer.args
            state = torch.load(path, map_location="cpu", weights_only=True) if path.exists() else {}
            if (record := state.pop(_RECORD, None)) and record["ranks"]:
                self._position.resumption = Resumption(
                    record, args.process_index, args.world_size, self.journal
                )
            self._loaded = dict(state)
        return self._loaded

    def _path_in(self, directory: str) -> str:
        return os.path.join(directory, f"checkpoint-{self.step_number()}")

    def _place(self) -> object:
        """An evaluation adds to the log, and may step a scheduler."""
        return len(self._trainer.state.log_history)
