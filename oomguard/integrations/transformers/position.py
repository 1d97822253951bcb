"""Notes each place at which a Trainer could go on, and runs what was still to come there after a resume.

The Trainer itself skips to the start of the open window. It leaves out what follows a step or an epoch.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

from transformers.trainer_callback import ExportableState

from oomguard.integrations.transformers.internals import Internals, Place
from oomguard.patching import patched, routed
from oomguard.resume.keeper import Keeper
from oomguard.resume.points import Position
from oomguard.resume.randomness import Generators, States, storable
from oomguard.resume.record import EarlyStop, Freezing, Resumption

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


def is_users(hook: object) -> bool:
    return not str(getattr(hook, "__module__", "")).startswith(("transformers.", "oomguard."))


class _Epoch(NamedTuple):
    number: int
    first_step: int
    length: int  # In steps, or 0 if it is the whole run's, as for a stream.


class TrainPosition:
    """Follows one call of `train`."""

    def __init__(self, trainer: Any, keeper: Keeper) -> None:
        self._trainer, self._keeper, self._internals = trainer, keeper, Internals(trainer)
        self.resumption: Resumption | None = None
        self._random: States | None = None  # For the place at which the Trainer restores its own.
        self._epoch_has_ended = self._is_open = self._is_judging = False
        self._ending = EarlyStop(lambda: (trainer.state.max_steps,))
        self._leaves_epoch = False  # Whether the resumed epoch has only its end to come.
        self._patches = ExitStack()
        self._freezing: Freezing | None = None
        self._epoch: _Epoch | None = None  # The one in which the next step is made, if the Trainer says.
        self._opening: States = {}  # In which that epoch's loader was opened.
        self._idle_workers: set[str] = set()  # Those that had drawn their seed before the restart.

    @contextmanager
    def following(self) -> Iterator[None]:
        handler = self._trainer.callback_handler
        with self._patches as patches:
            patches.enter_context(routed(handler, "on_train_begin", self._train_begins))
            patches.enter_context(routed(self._trainer, "get_batch_samples", self._window_begins))
            if any(is_users(getattr(type(callback), "on_step_end", None)) for callback in handler.callbacks):
                patches.enter_context(routed(handler, "on_step_end", self._step_ends))
            patches.enter_context(self._internals.reporting_through(self._report))
            patches.enter_context(routed(handler, "on_epoch_end", self._epoch_ends))
            patches.enter_context(self._internals.loading_rng_state_through(self._load_rng_state))
            patches.enter_context(routed(self._trainer, "get_eval_dataloader", self._evaluation_begins))
            yield

    def start(self, resumption: Resumption | None, length: int, reckoned: Place) -> Place:
        """The Trainer divides its steps by `length`, which is wrong once an epoch has ended before that."""
        state, (number, steps) = self._trainer.state, reckoned
        known = 0 if length == state.max_steps else length
        saved = resumption and resumption.first.get("epoch")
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
        self._keeper.note(self._describe("window"))
        return fetch(*args)

    def _epoch_opens(self) -> None:
        if self.resumption is None or self._epoch_has_ended:
            self._keeper.find_metrics()
        else:
            self._keeper.restore_metrics(self.resumption.own)  # `on_epoch_begin` may have reset them.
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
        self._keeper.note(self._describe("step_end"))
        return call(*args, **kwargs)

    def _report(self, report: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._look_for_ending()
        if any(getattr(self._trainer.control, request) for request in _REPORTS):
            self._keeper.note(self._describe("epoch_report" if self._epoch_has_ended else "step_report"))
        with patched(self, "_is_judging", True):
            report(*args, **kwargs)
            self._look_for_ending()

    def _epoch_ends(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._keeper.note(self._describe("step_done"))
        self._epoch_has_ended, self._is_open = True, False
        # A run that stops here may be given more steps, and then goes on within this epoch.
        if self._has_begun_epoch() and not self._trainer.control.should_training_stop:
            assert self._epoch is not None
            self._epoch = _Epoch(self._epoch.number + 1, self._trainer.state.global_step, self._epoch.length)
        return call(*args, **kwargs)

    def _describe(self, stage: str) -> Position:
        # Until the Trainer restores its RNG state, after it has skipped the batches, it has another.
        random = self._random or self._generators().capture()
        loss = self._internals.unlogged_loss(self._keeper.allocate)
        control = self._trainer.control
        data = {
            "stage": stage,
            "epoch": self._epoch and tuple(self._epoch),
            "workers": sorted(self._idle_workers | self._internals.started_workers()),
            "loss": loss,
            "freezing": self._freezing.changes() if self._freezing else {},
            "logs": len(self._trainer.state.log_history),
            "requests": {name: getattr(control, name) for name in _REPORTS},
            "leaves_epoch": control.should_epoch_stop and stage != "window",
            "ending": None if stage == "window" else self._look_for_ending(),
        }
        # The Trainer asks only that these states can be written as JSON.
        states = {key: deepcopy(one.state().get("attributes", {})) for key, one in self._stateful().items()}
        tick = (self._trainer.state.global_step, _STAGES.index(stage))
        drawn = {"random": random, "opening": self._opening}
        return Position(tick, 1, lambda: data | storable(drawn) | {"callbacks": json.dumps(states)})

    def _has_begun_epoch(self) -> bool:
        return self._epoch is not None and self._trainer.state.global_step > self._epoch.first_step

    def _look_for_ending(self) -> dict[str, Any] | None:
        return self._ending.look(self._trainer.control.should_training_stop, self._is_judging)

    def _stateful(self) -> dict[str, Any]:
        """The callbacks that export a state, by class and number, since a resume may change their order."""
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
        self._freezing = Freezing(trainer.model)
        if self.resumption is not None:
            own = self.resumption.own
            self._keeper.resume(self.resumption)
            self._keeper.restore_metrics(own)
            self._restore_callbacks(own)
            self._freezing.restore(own.get("freezing", {}))
            self._opening, self._idle_workers = own.get("opening", {}), set(own.get("workers", ()))
            if own.get("loss") is not None:
                self._internals.restore_unlogged_loss(*own["loss"])
            self._generators().restore(own["random"])
            control, state = trainer.control, trainer.state
            state.log_history = state.log_history[: own.get("logs")]  # The rest is logged again.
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
        self._internals.report(epoch)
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
        """Persistent workers draw a seed only when they start, which these must not do a second time."""
        for name, loader in self._internals.persistent_loaders().items():
            if name in self._idle_workers and name.startswith(kind):
                self._idle_workers.remove(name)
                random = (generators := Generators(self._trainer.args.device, [loader])).capture()
                iter(loader)
                generators.restore(random)

    def _generators(self) -> Generators:
        return Generators(self._trainer.args.device)
