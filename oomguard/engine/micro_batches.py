"""Call the step on the micro-batches of one batch, each from the same state, and join all that they did."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from oomguard.batches import CannotSplit, tensors
from oomguard.batches.layout import dimensions_in
from oomguard.batches.tree import Path, tree_of
from oomguard.caveats import Caveat, Verdict
from oomguard.engine.batch_run import Around, BatchRun
from oomguard.engine.checker import Checker
from oomguard.engine.context import Outcome, RunContext, loss_of
from oomguard.errors import CannotRecover, RetryBatch
from oomguard.host_copies import host_copy
from oomguard.objects import is_metric
from oomguard.operators import Observer, watching
from oomguard.patching import NO_CONTEXT
from oomguard.snapshot.changes import Change
from oomguard.snapshot.tensors import SMALL_BYTES
from oomguard.split.calls import LOGGED, OUTPUT, STATE, BranchTracer, Jump, Span, StepCall
from oomguard.split.comparison import Weigh
from oomguard.split.differences import values_to_compare
from oomguard.split.draws import DrawCount
from oomguard.split.join import Joiner, are_equal, without_unjoined
from oomguard.split.mixing import Mixing
from oomguard.split.observers import ArgumentUse, FirstRowsOnly, check_indices
from oomguard.split.rules import NumberRule, OutputLayout, Rules, name_of
from oomguard.split.trace import Trace
from oomguard.split.weights import WeightedTerms

BackwardOfCall = Callable[[StepCall, WeightedTerms], None]

_IGNORES_ITS_ARGUMENT = (
    "The step ignores its argument, and works on the loop's whole batch, so a micro-batch cannot reach it. "
    "Write `lambda b: loss(b)`, not `lambda b: loss(batch)`."
)


class StepRecorder:
    """Calls the step on some rows of one batch, and records what it does. It is the `Subject` of the check.

    `backward` is for the check's backward passes, and is None in evaluation.
    """

    def __init__(self, context: RunContext, run: BatchRun, backward: BackwardOfCall | None) -> None:
        self._options, self._backward = context.options, backward
        self._run, self._rollback = run, run.rollback
        self._has_branches = True  # If the first call meets no `if`, all the others run the same code.
        self._caches: set[str] = set()

    def call_on_rows(self, span: Span, traces: bool, safeguards: list[Observer] | None) -> StepCall:
        """Call it on a real micro-batch. With `safeguards`, no check has seen the step take such rows."""
        call = self._record(span, partial(self._run.call_on_rows, *span), traces, safeguards)
        if span[0] == 0:
            self._has_branches = bool(call.own_branches)
        return call

    def finish(self, call: StepCall, finds_changes: bool = True) -> None:
        """Note what the call has changed, and let go of its graph."""
        rollback = self._rollback
        if finds_changes and not rollback.shares_state:
            changes = rollback.snapshot.changes().items()
            self._caches.update(one.place.pattern for _, one in changes if _is_librarys_cache(one))
            # A metric counts its updates, and the last call leaves that count as the whole batch would.
            call.keep_changes({name: one for name, one in changes if not _is_update_count(one)}, _copy)
        call.release()
        if rollback.injection.was_mistaken:
            rollback.injection.was_mistaken = False
            raise RetryBatch("a list that seemed to note the batch sizes holds results")

    def is_optional(self, path: Path) -> bool:
        """Whether a run can do without this value, so that it is left out if it cannot be made right.

        That holds for a value that training only logs. It does not in evaluation, or for a value that a
        callback or a scheduler monitors or that ranks sync, since those are results.
        """
        is_value = path[0] == OUTPUT or len(path) > 1  # And not the loss or the gradients.
        return self.is_cache(path) or (is_value and self._run.step.is_optional(path))

    def is_cache(self, path: Path) -> bool:
        return path[0] == STATE and path[1] in self._caches

    # The methods of a `Subject`.

    def call(self, span: Span, weigh: Weigh | None, data: Any = None, kept: Collection[str] = ()) -> StepCall:
        batch, rows = self._run.batch, span[1] - span[0]
        self._rollback.restore_state(kept)
        call_step = partial(self._run.call_on_copy, batch.cut(*span) if data is None else data, rows)
        mixing, drawn = Mixing(rows), DrawCount()
        with FirstRowsOnly(rows, batch.rows or 1), mixing:
            call = self._record(span, call_step, traces=True, safeguards=[mixing, drawn])
        # Training can leave out what it only logs.
        results = [call.values[OUTPUT], call.values[LOGGED]] if call.loss is None else call.tensor
        mixing.note_results(tensors(results))
        call.mixing, call.drawn = mixing, drawn
        if weigh is not None and self._backward is not None:
            self._backward(call, weigh(call))
        self.finish(call)
        return call

    def take_gradients(self) -> list[list[float]]:
        gradients = self._rollback.gradients
        found = values_to_compare(one.grad if gradients.are_aside else None for one in gradients.parameters)
        gradients.drop()
        return found

    def layout(self, spans: Sequence[Span]) -> OutputLayout:
        run = self._run
        return OutputLayout(dimensions_in(self._options.batch_dim), run.batch.joiner(spans), run.step.align)

    def _record(
        self, span: Span, call_step: Callable[[Around], Any], traces: bool, safeguards: list[Observer] | None
    ) -> StepCall:
        trace = Trace() if traces or safeguards is not None else None
        with ExitStack() as rest_of_call:
            profile, copying = self._run.profile, self._rollback.copying_from_here
            known = frozenset[Jump]() if (case := profile.findings.latest) is None else case.rules.branches
            in_full = span[0] == 0 or safeguards is not None  # One call shows a library's change.
            tracer = BranchTracer(
                profile.reach.globals, known, lambda: rest_of_call.enter_context(copying()), in_full
            )
            branches = tracer if in_full or self._has_branches else None
            output = call_step(partial(self._observed, trace, branches, safeguards))
        call = StepCall(span, partial(self._run.batch.cut, *span), trace, self._options.weighting)
        if branches is not None:
            call.branches, call.functions = frozenset(branches.taken), frozenset(branches.functions)
        if self._backward is not None and (loss := loss_of(output)) is not None:
            if loss.numel() != 1:
                raise CannotRecover(
                    f"The loss has the shape {tuple(loss.shape)}. Reduce it to a single number."
                )
            call.keep_loss(loss)
        call.keep(OUTPUT, output)
        if logged := self._run.step.logged():
            call.keep(LOGGED, logged)
        return call

    @contextmanager
    def _observed(
        self, trace: Trace | None, branches: BranchTracer | None, safeguards: list[Observer] | None, data: Any
    ) -> Iterator[None]:
        observers: list[Observer] = [] if trace is None else [trace]
        use = None
        if safeguards is not None:
            use = ArgumentUse(list(tensors(data)), self._run.batch.tensors())
            observers += [use, check_indices, *safeguards]
        try:
            with watching(*observers) if observers else NO_CONTEXT, branches or NO_CONTEXT:
                yield
        finally:
            if use is not None and use.is_ignored:
                raise CannotRecover(_IGNORES_ITS_ARGUMENT) from None


class MicroBatches:
    """The passes over the micro-batches of one split batch, through all attempts at it.

    Each method may raise `RetryBatch`, when a check must come first or the split has turned out to differ.

    Attributes:
        calls: Those of the present pass that are finished.
    """

    def __init__(self, context: RunContext, run: BatchRun, backward: BackwardOfCall | None = None) -> None:
        self._run, self._rollback, self._policy = run, run.rollback, run.splitting
        self.recorder = StepRecorder(context, run, backward)
        self._checker = Checker(context, run, self.recorder, self.recorder.is_optional)
        self.calls: list[StepCall] = []
        self._passed_on: set[str] = set()  # The state that goes from call to call, and is not joined.

    @property
    def rules(self) -> Rules:
        return self._checker.rules

    @property
    def verdict(self) -> Verdict:
        return self._policy.verdict()

    @property
    def _needs_trace(self) -> bool:
        return self.rules.needs_trace or self.verdict == "unchecked"

    def release(self) -> None:
        """Let go of the calls' outputs. Their numbers stay, for a check to see whether its rules now fit."""
        for call in self.calls:
            call.drop_arrays()

    def begin_pass(self) -> list[Span]:
        """Returns the rows of each micro-batch. Call `forward` and `finish` for each."""
        self.calls, self._passed_on = [], set()
        self._rollback.injection.was_mistaken = False
        return self._run.spans()

    def run_forward(self, traces: bool = False, then: Callable[[StepCall], None] = lambda call: None) -> None:
        """A whole pass with no backward. `then` gets each finished call."""
        for span in self.begin_pass():
            call = self.forward(span, traces)
            self.require_check(call)
            self.finish(call)
            then(call)

    def forward(self, span: Span, traces: bool = False) -> StepCall:
        """Call the step from the state before the batch. Only draws for each sample are new."""
        traces = traces or self._needs_trace
        if not self.calls:
            return self.recorder.call_on_rows(span, traces, self._checker.safeguards())
        if self.calls[-1].changes:
            self._rollback.restore_state(self._passed_on)
        if self.rules.shares_python_rng:
            self._rollback.restore_python_rng()
        if (shared := self.rules.draws.shared) and not self._rollback.turn.was_shared:
            self._rollback.snapshot.random.restore_torch(only=shared)
        return self.recorder.call_on_rows(span, traces, None)

    def require_check(self, call: StepCall) -> None:
        """This waits for the first call of a pass, so that a batch that cannot fit costs no check."""
        if not self.calls:
            self._checker.require(call)
            if not call.is_traced and self._needs_trace:
                raise RetryBatch("its values need a trace")

    def is_last(self, call: StepCall) -> bool:
        return call.span[1] == self._run.batch.rows

    def finish(self, call: StepCall) -> None:
        """Call after the backward pass. If the step is known to change nothing, only the last call looks."""
        verdict = self.verdict
        finds_changes = self.is_last(call) or self.rules.has_state or verdict != "exact"
        self.recorder.finish(call, finds_changes)
        self.calls.append(call)
        if verdict == "inexact":  # What cannot be joined goes from call to call, as in accumulation by hand.
            norms = {id(norm._buffers) for norm in self._policy.batch_norms_in_use()}
            wrong = {path[1] for path in self.rules.wrong if path[0] == STATE}
            for name, change in call.changes.items():
                if change.place.pattern in wrong or id(change.owner) in norms:
                    self._passed_on.add(name)

    def join(self, loss: float | None = None, others: Sequence[StepCall] = ()) -> Outcome:
        """Leave the state as the whole batch would have, and return the output and the logged values."""
        verdict, last = self.verdict, self.calls[-1]
        if verdict == "exact":
            self._checker.require_branches(self.calls)
        joiner = self._joiner(loss, others)
        joined, failures = joiner.join(), joiner.failures
        is_new = bool(last.changes) and not self.rules.has_state and verdict == "exact"
        unseen: dict[Path, str] = {(STATE, min(last.changes)): "is new"} if is_new else {}
        self.resolve(failures | unseen, partial(self._numbers_join, loss))
        for path, reason in failures.items():
            self._leave_out(path, reason)
        failed = {path[:2] for path in failures}
        for name, value in joined[STATE].items():
            if name not in self._passed_on:
                self._write(name, value, failed)
        logged = {key: None if (LOGGED, key) in failed else one for key, one in joined[LOGGED].items()}
        return Outcome(joined[OUTPUT], [call.rows for call in self.calls], logged)

    def resolve(self, failures: Mapping[Path, str], is_settled: Callable[[], bool] = lambda: True) -> None:
        """Deal with the values that the rules do not give. A split that is known to differ goes ahead."""
        if self.verdict != "inexact":
            self._checker.require_rules(failures, is_settled)

    def _joiner(self, loss: float | None, others: Sequence[StepCall] = ()) -> Joiner:
        layout = self.recorder.layout([call.span for call in self.calls])
        return Joiner(self.rules, self.calls, layout, self.verdict, loss, others)

    def _numbers_join(self, loss: float | None) -> bool:
        joiner = self._joiner(loss)
        joiner.join()
        unknown = joiner.failures.keys() - self.rules.wrong.keys()
        return not any(isinstance(self.rules.by_path.get(path), NumberRule) for path in unknown)

    def _leave_out(self, path: Path, reason: str) -> None:
        if self.recorder.is_optional(path):
            if not self.recorder.is_cache(path):
                self._run.notes.append(_left_out(path, reason))
        elif path[0] == OUTPUT:
            raise CannotSplit(
                f"The outputs of a split batch cannot be joined: {name_of(path)} {reason}. Return a "
                "tensor of a fixed width with one row for each sample, or a list with one entry for each."
            )

    def _write(self, name: str, value: Any, failed: Collection[Path]) -> None:
        """Put a joined value in the place of the one that the last call has left."""
        last = self.calls[-1]
        change = next(call.changes[name] for call in reversed(self.calls) if name in call.changes)
        if (path := (STATE, change.place.pattern)) not in failed:
            if name not in last.changes or not are_equal(tree_of(value), tree_of(last.values[STATE][name])):
                change.write(value)
        elif self.recorder.is_optional(path):
            is_layers_cache = self.recorder.is_cache(path) and not is_metric(change.owner)
            if not is_layers_cache:  # That may stay as it is.
                change.write(without_unjoined(value))


def _left_out(path: Path, reason: str) -> Caveat:
    what = name_of(path)
    return Caveat(
        "value_left_out",
        f"{what[0].upper()}{what[1:]} is left out of split batches.",
        f'It {reason}. To keep it, use a torchmetrics object, or take "split" out of `remedies`.',
    )


def _is_librarys_cache(change: Change) -> bool:
    """Whether a library keeps this only for its own use, and computes it again when it needs it."""
    owner = change.owner
    if is_metric(owner):
        return change.place.key in ("_forward_cache", "_computed")
    if not (type(owner).__module__.startswith("transformers.models.") and change.kind == "assigned"):
        return False
    # As Qwen-VL's `rope_deltas`. An attribute that a user has put on the layer is not named by its code.
    return change.place.key in inspect.unwrap(type(owner).__init__).__code__.co_names


def _is_update_count(change: Change) -> bool:
    return change.place.key == "_update_count" and is_metric(change.owner)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if tensor.nbytes <= SMALL_BYTES else host_copy(tensor)
