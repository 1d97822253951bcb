"""Rehearses an OOM and each remedy on one batch, and makes the table that `oomguard check` prints.

The batch goes through the real retry loop several times. Each attempt is refused until a remedy is on.
"""

from __future__ import annotations

import inspect
import os
import sys
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from oomguard.batches import Batch, cloned
from oomguard.caveats import Caveat, verdict_of
from oomguard.diagnostics.device import in_use, peak
from oomguard.diagnostics.journal import PAGING, Journal
from oomguard.diagnostics.report import VERDICT_WORDS
from oomguard.engine.batch_run import BatchRun
from oomguard.engine.context import Backward, RunContext, Step, StepProfile
from oomguard.engine.core import Core
from oomguard.engine.retry import roll_back_for_good, run_batch
from oomguard.engine.rollback import Rollback
from oomguard.engine.runner import Evaluation, Training
from oomguard.engine.threads import Threads, Turn
from oomguard.errors import CannotRecover
from oomguard.log import logger
from oomguard.objects import is_users
from oomguard.operators import Call, Run, storages_in, traits_of, watching
from oomguard.options import Options
from oomguard.paging.scope import paging_paused
from oomguard.patching import patched
from oomguard.remedies import Plan, Planner, remedy_class
from oomguard.remedies.base import OFFLOAD, SPLIT
from oomguard.split.observers import HostMeter
from oomguard.testing import memory_limit
from oomguard.units import format_bytes

_TIMED_RUNS = 3  # The quickest counts.
_SLOW = 3  # A step that takes this many times as long as the batch as it is gets a note.
_HEADER = ["", "result", "memory", "time", "how it runs"]
_WIDTH = 110

Fits = Callable[[Plan], bool]


@dataclass
class CheckResult:
    """Holds what the check has found. The script's process writes it as JSON, and the command prints it.

    Attributes:
        tables: By their titles. Each row has the cells of `_HEADER`.
        notes: Why something stops, is slow or is not exact.
        unchecked: What could not be rehearsed.
        dangers: Why the job is not protected. Without any, it is.
        needs_command: Whether the protection comes from `oomguard run`, and not from the script.
        is_final: Whether the script has come to its first training batch, and must not go on.
    """

    tables: dict[str, list[list[str]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    dangers: list[str] = field(default_factory=list)
    needs_command: bool = False
    is_final: bool = False

    def __str__(self) -> str:
        rows = [_HEADER, *(row for table in self.tables.values() for row in table)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        row_format = "  {{:<{}}}  {{:<{}}}  {{:>{}}}  {{:>{}}}  {{}}".format(*widths[:-1])
        lines = []
        for title, table in self.tables.items():
            lines += [title, *(row_format.format(*row).rstrip() for row in (_HEADER, *table)), ""]
        unchecked = [f"Not checked: {'; '.join(self.unchecked)}."] if self.unchecked else []
        for note in (*self.notes, *unchecked):
            lines += textwrap.wrap(note, _WIDTH, subsequent_indent="  ", break_long_words=False)
        verdict = "protected" + ", if you start it with `oomguard run`" * self.needs_command
        if self.dangers:
            verdict = f"NOT protected: {'; '.join(self.dangers)}"
        return "\n".join([*lines, f"oomguard: this job is {verdict}."])


@dataclass
class Trial:
    """This is one row of the table. Without a `plan`, the batch could not run that way."""

    plan: Plan | None = None
    caveats: list[Caveat] = field(default_factory=list)
    reason: str = ""  # Why there is no plan.
    met_oom: bool = False
    memory: int = 0
    seconds: float = float("inf")


class Rehearsal:
    """Tries one batch in every way, and learns and counts nothing. `backward` is None in evaluation."""

    def __init__(self, core: Core, step: Step, batch: Any, backward: Backward | None) -> None:
        self._core, self._step, self._batch, self._backward = core, step, batch, backward
        self._kind = "evaluation" if backward is None else "training"
        self._device = core.model_index.device()
        # By the words with which the guard's messages name a side effect, the first line that has it.
        self._lines: dict[str, str] = {}
        self._run: BatchRun | None = None

    def add_to(self, result: CheckResult) -> None:
        self._core.model_index.refresh()
        with patched(logger, "disabled", True), paging_paused():
            as_it_is, remedies = self._try(self._core.options, lambda plan: True, self._finding_lines), {}
            for name in self._remedy_names():
                remedies[name] = self._try_remedy(name, as_it_is)
            after_oom = self._try_oom(as_it_is, {name for name, trial in remedies.items() if trial.plan})
        trials = {"as it is": as_it_is, "after an OOM": after_oom, **remedies}
        title = f"{self._kind.capitalize()}: a batch of {Batch(self._batch).describe()} on {self._device}"
        result.tables[title] = [self._row(name, trial, name in remedies) for name, trial in trials.items()]
        result.notes += self._notes(trials, as_it_is)
        if after_oom.plan is None:
            result.dangers.append(f"an OOM in {self._kind} would stop it")

    # Trials.

    def _remedy_names(self) -> list[str]:
        allowed = self._core.options.remedies
        names = [name for name in allowed if self._backward or remedy_class(name).helps_evaluation]
        return names + [PAGING] * (OFFLOAD in allowed)

    def _try_remedy(self, name: str, as_it_is: Trial) -> Trial:
        """Try this remedy alone, even where it is not exact."""
        options = self._core.options
        names = [OFFLOAD if name == PAGING else name, *[SPLIT] * (options.micro_batch_size is not None)]
        options = replace(options, remedies=list(dict.fromkeys(names)), strict=False)
        if name != PAGING:
            trial = self._try(options, lambda plan: name in plan.remedies and not plan.is_paged, name=name)
            is_idle = trial.plan is not None and name not in trial.plan.remedies
            return Trial(reason="it finds nothing to do in this step") if is_idle else trial
        if why_not := self._core.offloader.why_unavailable(self._device):
            return Trial(reason=why_not)
        # The pager moves only what does not fit, so it gets half of the room that the batch has taken.
        room = max(as_it_is.memory - in_use(self._device), 0) // 2
        with memory_limit(room, self._device) if as_it_is.plan and not as_it_is.met_oom else nullcontext():
            return self._try(options, lambda plan: plan.is_paged)

    def _try_oom(self, as_it_is: Trial, useful: set[str]) -> Trial:
        """The batch does not fit until a remedy that does something is on. A real OOM has shown that too."""
        if (usual := as_it_is.plan) is None or as_it_is.met_oom:
            return as_it_is
        return self._try(
            self._core.options,
            lambda plan: (
                not plan.is_same_as(usual) and (plan.is_paged or not useful.isdisjoint(plan.remedies))
            ),
        )

    def _try(
        self,
        options: Options,
        fits: Fits,
        around_first: Callable[[], AbstractContextManager[object]] = nullcontext,
        name: str | None = None,
    ) -> Trial:
        """Each rank runs as many batches as the others, whatever becomes of them."""
        options = replace(options, wait=0, on_failure="raise", grow=False)
        context = self._core.new_context(self._backward is not None, options, Journal())
        trial, meter = Trial(), HostMeter()
        profile = StepProfile(uses_cuda_graphs=self._core.uses_cuda_graphs(self._step))
        is_measured_by_hand = self._device.type != "cuda"
        arounds: list[AbstractContextManager[object]]
        arounds = [around_first(), *[nullcontext()] * _TIMED_RUNS, *[watching(meter)] * is_measured_by_hand]
        for index, around in enumerate(arounds):
            seconds, reason = self._run_once(context, profile, fits, around)
            assert self._run is not None
            trial.met_oom |= bool(self._run.failures)
            if reason is not None:
                trial.reason = trial.reason or self._why_unusable(context.planner, name) or reason
                if not self._core.ranks.has_peers:
                    break
            elif 0 < index <= _TIMED_RUNS:
                trial.seconds, trial.memory = min(trial.seconds, seconds), peak(self._device)
                trial.plan, trial.caveats = self._run.plan, self._run.caveats()
        if is_measured_by_hand:
            trial.memory = meter.peak + sum(one.nbytes() for one in storages_in(self._held()))
        return replace(trial, plan=None) if trial.reason else trial

    def _run_once(
        self, context: RunContext, profile: StepProfile, fits: Fits, around: AbstractContextManager[object]
    ) -> tuple[float, str | None]:
        """Returns the seconds, and why the run would stop, if it would."""
        core, reason = self._core, None

        def forward(batch: Any) -> Any:
            output = self._step.forward(batch)
            # It fails only now, so that the retry has most to undo.
            if not run.rollback.is_checking and not fits(run.plan):
                raise torch.OutOfMemoryError("This rehearses running out of memory.")
            return output

        step = replace(self._step, forward=forward, origin=self._step.origin or self._step.forward)
        self._run = None
        for parameter in core.model_index.parameters() if self._backward else ():
            parameter.grad = None
        with Turn(Threads()) as turn:
            rollback, number = Rollback(context, profile, turn), core.step_number()
            run = self._run = BatchRun(context, step, cloned(self._batch), profile, rollback, number)
            runner = (
                Training(context, run, replace(self._backward), core.updates, None)
                if self._backward
                else Evaluation(context, run)
            )
            if self._device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(self._device)
            began = self._now()
            with core.ranks.batch(context.training, run.rollback.save_buffers), around:
                try:
                    run_batch(context, runner)
                except CannotRecover as stop:
                    reason = str(stop)
                    self._roll_back(runner)
                finally:
                    run.close()
        return self._now() - began, reason

    def _roll_back(self, runner: Training | Evaluation) -> None:
        try:
            roll_back_for_good(runner)
        except CannotRecover:  # Nothing trains on these weights.
            runner.abort()
        runner.finish(skipped=True)

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()

    def _held(self) -> Iterator[torch.Tensor]:
        yield from self._core.model_index.parameters()
        yield from Batch(self._batch).tensors()

    def _why_unusable(self, planner: Planner, name: str | None) -> str | None:
        run = self._run
        if name is None or run is None or run.size is None:
            return None
        if name == SPLIT:
            is_single = run.batch.rows == 1 and "the batch has one sample"
            return run.batch.refusal or run.splitting.why_impossible() or is_single or None
        return planner.why_unusable(name, run.request())

    # The user's lines.

    @contextmanager
    def _finding_lines(self) -> Iterator[None]:
        """Notes where the step does what keeps a batch whole. The guard's messages name no line for these."""
        weights, is_on = set(map(id, storages_in(self._core.model_index.parameters()))), True

        def note(what: str) -> None:
            is_in_step = self._run is not None and self._run.rollback.step_is_running
            if is_on and is_in_step and what not in self._lines:
                self._lines[what] = ""  # Finding the line may open files.
                self._lines[what] = users_line()

        def observe(run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            traits = traits_of(op)
            if "batch_norm" in traits.name and traits.named(args, kwargs).get("training", True):
                note("BatchNorm")
            elif written := set(map(id, storages_in(Call(op, args, kwargs).targets()))):
                assert self._run is not None
                if written & weights:
                    note("changes the weights")
                elif self._run.size and written & set(map(id, storages_in(self._run.batch.tensors()))):
                    note("of its batch in place")
            return run(op, args, kwargs)

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
                note("a file")

        sys.addaudithook(audit)
        try:
            with watching(observe):
                yield
        finally:
            is_on = False  # An audit hook cannot be removed.

    def _line_for(self, text: str) -> str:
        """Return the line of the side effect that this message is about, or else that of the step."""
        step = self._step.origin or self._step.forward
        functions = (inspect.unwrap(getattr(step, "func", step)), self._core.model_index.model.forward)  # type: ignore[arg-type]
        lines = (line for what, line in self._lines.items() if what in text)
        return next(filter(None, (*lines, *map(line_of, functions))), None) or users_line()

    # The table.

    def _row(self, name: str, trial: Trial, is_remedy: bool) -> list[str]:
        if trial.plan is None:
            is_brief = is_remedy and not trial.reason.endswith(".")  # Whole sentences become notes.
            how = trial.reason if is_brief else "see below"
            return [name, "no help" if is_remedy else "stops", "", "", how]
        result = VERDICT_WORDS[verdict_of(caveat.level for caveat in trial.caveats)]
        how = trial.plan.describe() + ", after a real OOM" * (trial.met_oom and name == "as it is")
        return [name, result, format_bytes(trial.memory), f"{1000 * trial.seconds:,.1f} ms", how]

    def _notes(self, trials: dict[str, Trial], as_it_is: Trial) -> list[str]:
        """Give each caveat and reason once, with the rows that it is about."""
        rows: dict[str, list[str]] = {}
        for name, trial in trials.items():
            for text in [*map(str, trial.caveats), *[trial.reason] * trial.reason.endswith(".")]:
                rows.setdefault(text, []).append(name)
        notes = [
            f"{self._line_for(text)} ({self._kind}, {', '.join(names)}): {text}"
            for text, names in rows.items()
        ]
        after_oom = trials["after an OOM"]
        if after_oom.plan and (factor := after_oom.seconds / as_it_is.seconds) > _SLOW:
            line = self._line_for(" ".join(rows))
            notes.append(f"{line} ({self._kind}, after an OOM): The step takes {factor:.0f} times as long.")
        return notes


def users_line() -> str:
    """Return the innermost line of the user's own code that is running, such as "train.py:27"."""
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((_location(file, line) for file, line in lines if _is_source(file)), "the script")


def line_of(function: object) -> str | None:
    """Return where the user has defined this function, or None if it is a library's."""
    code = getattr(function, "__code__", None)
    return _location(code.co_filename, code.co_firstlineno) if code and _is_source(code.co_filename) else None


def _location(file: str, line: int) -> str:
    return f"{min(file, os.path.relpath(file), key=len)}:{line}"


def _is_source(file: str) -> bool:
    return is_users(file) and os.path.isfile(file)
