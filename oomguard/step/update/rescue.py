"""Run an action so that an OOM never reaches it.

The OOM is caught at the operator that raised it, which has written nothing yet. Storages that this
operator does not need go to the host, the operator runs again, and the action carries on unaware.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from oomguard.errors import CannotRecover
from oomguard.memory.device import release
from oomguard.memory.recognise import is_oom
from oomguard.step.update.intercept import Functions, Operators
from oomguard.step.update.operators import Call, storages_in, tensors_in
from oomguard.step.update.replay import Progress
from oomguard.step.update.shelf import Shelf
from oomguard.step.update.undo import Undo

T = TypeVar("T")

MAX_WAITS = 16  # For one action. Each ends with memory that came back, and was taken again.


class Rescue:
    """One run of one action. `progress` holds the writes that a bare run has made, to be left out."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        undo: Undo,
        on_oom: Callable[[BaseException], None],
        wait: Callable[[], bool],
        progress: Progress | None = None,
    ) -> None:
        self._shelf = Shelf(optimizers)
        self._undo, self._on_oom, self._wait, self._progress = undo, on_oom, wait, progress
        self._modes = ExitStack()
        self._met_oom = False
        self._effects = 0  # Operators so far that must not run twice.
        self._may_move = True
        self._move_count = 1
        self._waits_left = MAX_WAITS
        self._fatal: BaseException | None = None  # The OOM at which the rescue gave up.
        self._failed_while_paused = False

    def run(self, action: Callable[[], T]) -> T:
        try:
            return self._complete(action)
        except BaseException as error:
            if self._fatal is None and (self._failed_while_paused or not is_oom(error)):
                self._shelf.settle()
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the action's temporaries.
            oom = self._fatal or error
            raise self._give_up(oom) from oom
        finally:
            self._fatal = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let other code run in the middle of the action, with every storage in its place."""
        self._modes.close()
        try:
            self._bring_all_back()
            self._failed_while_paused = True
            yield
            self._failed_while_paused = False
        finally:
            self._enter_modes()

    def _complete(self, action: Callable[[], T]) -> T:
        with self._modes:
            self._enter_modes()
            result = action()
        if self._fatal is not None:
            raise self._fatal  # The action caught it, and did something else than without a limit.
        self._bring_all_back()
        return result

    def _enter_modes(self) -> None:
        self._modes.enter_context(torch.compiler.set_stance("force_eager"))  # Or operators would be hidden.
        self._modes.enter_context(Functions(self._on_function))
        self._modes.enter_context(Operators(self._on_operator))

    def _on_function(self, name: str, operands: list[Tensor], call: Callable[[], T]) -> T:
        """Covers what bypasses the dispatcher: `torch.tensor`, boxed Python numbers, raw pointers."""
        if name == "data_ptr":
            self._shelf.pin(operands)
            self._undo.possible = False
        return self._persist(call, operands, repeatable=name != "backward")

    def _on_operator(self, call: Call) -> Any:
        if not call.traits.over_lists:
            return self._run_operator(call)
        if not (self._met_oom or self._progress or call.may_fail_midway()):
            try:
                return self._run_operator(call, retry=False)
            except Exception as error:
                if not is_oom(error) or call.traits.written:
                    raise
                self._note_oom(error)
        results = [self._run_operator(part) for part in call.unrolled()]
        return tensors_in(results) if call.traits.returns else None

    def _run_operator(self, call: Call, retry: bool = True) -> Any:
        self._effects += not call.traits.repeatable
        if call.traits.written:
            if self._progress and self._progress.skips(call):
                return call.targets()[0] if call.traits.returns else None
            if self._undo.possible:
                self._persist(partial(self._before_write, call), call.operands())
        result = self._persist(call.run, call.operands()) if retry else call.run()
        self._shelf.note(call, result)
        return result

    def _before_write(self, call: Call) -> None:
        for target in call.targets():
            if not self._undo.possible:
                return
            if target.layout is not torch.strided:
                self._undo.possible = False
            elif target.untyped_storage() not in self._shelf.made:
                self._undo.before_write(target.untyped_storage(), self._met_oom)

    def _persist(self, call: Callable[[], T], operands: Sequence[Any], repeatable: bool = True) -> T:
        """Call with the tensors in `operands` in place, again and again while more room can be made."""
        effects, failed_before = self._effects, False
        while True:
            try:
                if self._met_oom:
                    self._shelf.bring_back(storages_in(operands))
                return call()
            except Exception as error:
                if not is_oom(error) or self._fatal is not None:
                    raise
                self._note_oom(error)
                untouched = repeatable and self._effects == effects
                if not untouched or (failed_before and not self._make_room(operands)):
                    self._fatal = error
                    raise
            failed_before = True

    def _note_oom(self, error: BaseException) -> None:
        if not self._met_oom:
            self._met_oom = True
            self._on_oom(error)
            for device in self._shelf.devices():
                release(device)

    def _make_room(self, operands: Sequence[Any]) -> bool:
        if self._may_move and self._shelf.move_aside(self._move_count, keep=storages_in(operands)):
            self._move_count *= 2  # A failed allocation is slow on a GPU, so few should be enough.
            return True
        self._waits_left -= 1
        return self._waits_left >= 0 and self._wait()

    def _bring_all_back(self) -> None:
        self._may_move = False
        self._persist(self._shelf.bring_all_back, ())
        self._may_move = True

    def _give_up(self, oom: BaseException) -> CannotRecover:
        self._note_oom(oom)
        traceback.clear_frames(oom.__traceback__)
        undone = self._undo.apply(self._shelf)
        self._shelf.settle()
        outcome = "are as they were before it" if undone else "may be partly updated"
        return CannotRecover(
            "The update does not fit, even with all that it can spare moved to the host. "
            f"The weights and the optimizer's state {outcome}. A smaller batch cannot help: "
            "use an optimizer with less state, shard it with FSDP2, or free memory on the device.",
            torn=not undone,
        )
