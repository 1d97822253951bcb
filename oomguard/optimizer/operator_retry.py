"""Run an action so that an OOM never reaches it.

The OOM is caught at the operator that raised it, which has written nothing yet if it is one of torch's.
Storages that it does not need go to the host, it runs again, and the action carries on unaware.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, repeat
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from oomguard.errors import CannotRecover
from oomguard.memory.device import release
from oomguard.memory.recognise import is_oom
from oomguard.optimizer.backup import Backup
from oomguard.optimizer.intercept import Functions, Operators
from oomguard.optimizer.mobility import OffloadPolicy
from oomguard.optimizer.offload import HostOffload
from oomguard.optimizer.operators import Call, storages_in, tensors_in
from oomguard.optimizer.replay import CompletedWrites

T = TypeVar("T")

MAX_WAITS = 16  # For one action. Each ends with memory that came back, and was taken again.


class OperatorRetry:
    """One run of one action. `progress` holds the writes that a bare run has made, to be left out."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        undo: Backup,
        on_oom: Callable[[BaseException], None],
        wait: Callable[[], bool],
        progress: CompletedWrites | None = None,
        mobility: OffloadPolicy | None = None,
    ) -> None:
        self._mobility = mobility or OffloadPolicy()
        self._shelf = HostOffload(optimizers)
        self._undo, self._on_oom, self._wait, self._progress = undo, on_oom, wait, progress
        self._modes = ExitStack()
        self._met_oom = False
        self._effects = 0  # Operators so far that must not run twice.
        self._move_count = 1
        self._waits_left = MAX_WAITS
        self._fatal: BaseException | None = None  # The OOM at which the rescue gave up.
        self._failed_while_paused = False
        self._cut_short: str | None = None  # An extension's operator that may have written half.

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
        self._mobility.observe(call)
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
        run = call.run if call.traits.atomic else partial(self._run_once, call)
        result = self._persist(run, call.operands()) if retry else run()
        self._shelf.note(call, result)
        return result

    def _run_once(self, call: Call) -> Any:
        try:
            return call.run()
        except Exception as error:
            if is_oom(error):
                self._fatal, self._cut_short = error, call.operator.name()
            raise

    def _before_write(self, call: Call) -> None:
        for target in call.targets():
            if not self._undo.possible:
                return
            if target.layout is not torch.strided:
                self._undo.possible = False
            elif target.untyped_storage() not in self._shelf.made:
                self._undo.before_write(target.untyped_storage(), self._met_oom)

    def _persist(self, call: Callable[[], T], operands: Sequence[Any] | None, repeatable: bool = True) -> T:
        """Call with the tensors in `operands` in place, again and again while more room can be made.

        With `None` for `operands`, the call needs every tensor in place, so none is moved for it.
        """
        effects, failed_before, ways = self._effects, False, self._ways_to_make_room(operands)
        while True:
            try:
                if self._met_oom:
                    self._shelf.bring_back(storages_in(operands or ()))
                return call()
            except Exception as error:
                if not is_oom(error) or self._fatal is not None:
                    raise
                self._note_oom(error)
                untouched = repeatable and self._effects == effects
                if not untouched or (failed_before and not next(ways, False)):
                    self._fatal = error
                    raise
            failed_before = True

    def _note_oom(self, error: BaseException) -> None:
        if not self._met_oom:
            self._met_oom = True
            self._on_oom(error)
            self._empty_cache()

    def _empty_cache(self) -> None:
        for device in self._shelf.devices():
            release(device)

    def _ways_to_make_room(self, operands: Sequence[Any] | None) -> Iterator[bool]:
        """Makes some room for each value that it gives, until there is no way left."""
        if operands is not None and self._mobility.allowed:
            while self._shelf.move_aside(self._move_count, keep=storages_in(operands)):
                self._move_count *= 2  # A failed allocation is slow on a GPU, so few should be enough.
                yield True
            # The operands themselves may lie so that they leave no block large enough.
            if self._shelf.move_aside(sys.maxsize, keep=()):
                self._empty_cache()
                yield True
        while self._waits_left > 0:
            self._waits_left -= 1
            yield self._wait()

    def _bring_all_back(self) -> None:
        attempts = chain([self._shelf.bring_all_back], repeat(self._shelf.repack))
        self._persist(lambda: next(attempts)(), None)

    def _give_up(self, oom: BaseException) -> CannotRecover:
        self._note_oom(oom)
        traceback.clear_frames(oom.__traceback__)
        undone = self._undo.apply(self._shelf)
        self._shelf.settle()
        outcome = "are as they were before it" if undone else "may be partly updated"
        return CannotRecover(
            f"{self._reason()} The weights and the optimizer's state {outcome}. A smaller batch cannot help: "
            "use an optimizer with less state, shard it with FSDP2, or free memory on the device.",
            torn=not undone,
        )

    def _reason(self) -> str:
        if self._cut_short is not None:
            return f"Memory ran out inside `{self._cut_short}`, which is not torch's and cannot be run twice."
        if not self._mobility.allowed:
            return "The update does not fit, and this optimizer's tensors cannot be moved to CPU memory."
        return "The update does not fit, even with all that it can spare moved to the host."
