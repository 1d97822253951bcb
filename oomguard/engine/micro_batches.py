"""Call the step on the micro-batches of one batch, each from the same state, and join all that they did."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import CodeType
from typing import Any

from torch import Tensor

from oomguard.batches import CannotSplit, tensors
from oomguard.batches.layout import dimensions_in
from oomguard.batches.tree import Path, tree_of
from oomguard.caveats import Caveat
from oomguard.engine.batch_run import BatchRun
from oomguard.engine.checker import Checker
from oomguard.engine.context import RunContext, loss_of
from oomguard.errors import CannotRecover, Restart
from oomguard.objects import is_metric
from oomguard.operators import Observer, watching
from oomguard.paging.host_tensors import host_copy
from oomguard.patching import weakly
from oomguard.snapshot.snapshot import Change
from oomguard.snapshot.tensors import SMALL_BYTES
from oomguard.split.calls import LOGGED, LOSS, OUTPUT, STATE, BranchTracer, Span, StepCall, place_of
from oomguard.split.comparison import Weigh
from oomguard.split.differences import sampled_values
from oomguard.split.join import Joiner, Trust, are_equal, without_unjoined
from oomguard.split.observers import ArgumentUse, FirstRowsOnly, check_indices
from oomguard.split.rules import NumberRule, OutputLayout, Rules, name_of
from oomguard.split.trace import Trace
from oomguard.split.weights import WeightedTerms

_NOTHING = nullcontext()
_IGNORES_ITS_ARGUMENT = (
    "The step ignores its argument, and works on the loop's whole batch, so a micro-batch cannot reach it. "
    "Write `lambda b: loss(b)`, not `lambda b: loss(batch)`."
)


class MicroBatches:
    """The calls of a split batch, through all attempts at it. It is also the `Subject` of their check.

    `backward` is for the check's backward passes, and is None in evaluation.

    Attributes:
        calls: Those of the present pass that are finished.
    """

    def __init__(
        self,
        context: RunContext,
        run: BatchRun,
        backward: Callable[[StepCall, WeightedTerms], None] | None = None,
    ) -> None:
        self._context, self._run, self._rollback, self._backward = context, run, run.rollback, backward
        # A cycle would keep the batch and its outputs alive until a garbage collection.
        self.checker = Checker(context, run, weakref.proxy(self), weakly(self.is_optional))
        self.calls: list[StepCall] = []
        self._code: frozenset[CodeType] = frozenset()
        self._has_branches = True
        self._in_turn: set[str] = set()
        self._caches: set[str] = set()

    @property
    def rules(self) -> Rules:
        """Those of this batch's case, or before its first call those of the last batch's."""
        latest = self._run.profile.findings.latest
        return Rules() if latest is None else latest.rules

    @property
    def trust(self) -> Trust:
        """How far the `Joiner` may go beyond the rules."""
        caveat = self._run.splitting.caveat()
        return "rules" if caveat is None else "guess" if caveat.level == "inexact" else "certain"

    @property
    def needs_trace(self) -> bool:
        return self.rules.needs_trace or self.trust == "certain"

    # The real micro-batches.

    def release(self) -> None:
        """Let go of the calls' outputs. Their numbers stay, for a check to see whether its rules now fit."""
        for call in self.calls:
            call.drop_arrays()

    def begin_pass(self) -> None:
        self.calls, self._in_turn = [], set()
        self._rollback.injection.was_mistaken = False

    def forward(self, span: Span, traces: bool) -> StepCall:
        """Call the step from the state before the batch. Its random numbers go on from the last call's."""
        run, is_first = self._run, not self.calls
        if self.calls and self.calls[-1].changes:
            self._rollback.restore_state(self._in_turn)
        if self.calls and self.rules.shares_python_rng:
            self._rollback.restore_python_rng()
        guards = self.checker.observers_for_first_call() if is_first else None
        return self._call(span, partial(run.call_on_rows, *span), traces or guards is not None, guards)

    def finish(self, call: StepCall, is_last: bool) -> None:
        """Call after the backward pass. If the step is known to change nothing, only the last call looks."""
        self._finish(call, looks=is_last or self.rules.has_state or self.trust != "rules")
        self.calls.append(call)
        if self.trust == "guess":  # What cannot be joined goes from call to call, as in accumulation by hand.
            norms = {id(norm._buffers) for norm in self._run.splitting.batch_norms_in_use()}
            wrong = {path[1] for path in self.rules.wrong if path[0] == STATE}
            self._in_turn |= {name for name, change in call.changes.items() if change.place.pattern in wrong}
            self._in_turn |= {name for name, change in call.changes.items() if id(change.owner) in norms}

    def require_check(self, first: StepCall) -> None:
        """Call once the first micro-batch has run forward, so that a batch that cannot fit costs no check."""
        first.read()
        graph, findings = first.graph, self._run.profile.findings
        if graph is not None and not (findings.below_loss and "chunking" in self._run.plan.levels):
            findings.below_loss = graph.below()  # A chunked head has another graph for the same loss.
        switched_off = frozenset(at for at, factor in enumerate(first.factors) if factor == ("multiplier", 0))
        loss: Hashable = None if graph is None else (graph.top, findings.below_loss, switched_off)
        self.checker.require((self._code, loss), first.branches)
        if self.needs_trace and not first.is_traced:
            raise Restart("its values need a trace")

    def join(self, loss: float | None = None, others: Sequence[StepCall] = ()) -> dict[str, Any]:
        """Leave the state as the whole batch would have, and return the output and the logged values."""
        self._require_branches()
        run, joiner = self._run, self._joiner(loss)
        joiner.others = others
        joined = joiner.join()
        has_missed_state = self.calls[-1].changes and not self.rules.has_state and self.trust == "rules"
        failures = joiner.failures | (
            {(STATE, min(self.calls[-1].changes)): "is new"} if has_missed_state else {}
        )
        self.resolve(failures, lambda: self._would_join(loss))
        for path, reason in joiner.failures.items():
            if path[0] == OUTPUT and not self.is_optional(path):
                raise CannotSplit(
                    f"The outputs of a split batch cannot be joined: {name_of(path)} {reason}. Return a "
                    "tensor of a fixed width with one row for each sample, or a list with one entry for each."
                )
            if self.is_optional(path) and not self._is_cache(path):
                run.notes.append(_left_out(path, reason))
        for name, value in joined[STATE].items():
            if name not in self._in_turn:
                self._write(name, value, {path[1] for path in joiner.failures if path[0] == STATE})
        failed_logs = {path[1] for path in joiner.failures if path[0] == LOGGED}
        joined[LOGGED] = {key: None if key in failed_logs else value for key, value in joined[LOGGED].items()}
        return joined

    def resolve(self, failures: Mapping[Path, str], is_settled: Callable[[], bool] = lambda: True) -> None:
        """Check again for values that the rules do not give, and then give up on splitting this batch."""
        if self.trust == "guess":
            return
        unknown = [path for path in failures if path not in self.rules.wrong or not self.is_optional(path)]
        required = [path for path in unknown if not self.is_optional(path)]
        self.checker.require_again(bool(required), bool(unknown), is_settled)
        if not self._context.ranks.any(bool(required)):
            return
        self._run.splitting.difference = (
            f"{name_of(required[0])} {failures[required[0]]}." if required else "it does so on another rank."
        )
        raise Restart("its values cannot be joined")

    def is_optional(self, path: Path) -> bool:
        """Whether a run can do without this value, so that it is left out if it cannot be made right."""
        is_value = path[0] != LOSS and len(path) > (path[0] != OUTPUT)
        return self._is_cache(path) or (is_value and self._run.step.is_optional(path))

    def _is_cache(self, path: Path) -> bool:
        return path[0] == STATE and path[1] in self._caches

    # The check's `Subject`.

    def call(self, span: Span, weigh: Weigh | None, data: Any = None, kept: Collection[str] = ()) -> StepCall:
        run = self._run
        self._rollback.restore_state(kept)
        call_step = partial(
            run.call_on_copy, run.batch.cut(*span) if data is None else data, span[1] - span[0]
        )
        with FirstRowsOnly(span[1] - span[0], run.batch.rows or 1):
            call = self._call(span, call_step, traces=True, guards=[], is_check=True)
        if weigh is not None and self._backward is not None:
            self._backward(call, weigh(call))
        self._finish(call, looks=True)
        return call

    def take_gradients(self) -> list[list[float]]:
        gradients = self._rollback.gradients
        found = (
            sampled_values(parameter.grad for parameter in gradients.parameters)
            if gradients.are_aside
            else []
        )
        gradients.drop()
        return found or [[] for _ in gradients.parameters]

    def layout(self, spans: Sequence[Span]) -> OutputLayout:
        run = self._run
        return OutputLayout(
            dimensions_in(self._context.options.batch_dim), run.batch.joiner(spans), run.step.align
        )

    def _call(
        self,
        span: Span,
        call_step: Callable[..., Any],
        traces: bool,
        guards: Sequence[Observer] | None,
        is_check: bool = False,
    ) -> StepCall:
        """With `guards`, the rows may be unlike any that the step has been seen to take."""
        run, trace, branches = self._run, Trace() if traces else None, BranchTracer()
        is_first = not self.calls and not is_check
        may_branch = is_first or self._has_branches  # If that call has met no `if`, all run the same code.

        @contextmanager
        def observed(data: Any) -> Iterator[None]:
            use = ArgumentUse(list(tensors(data)), run.batch.tensors()) if guards is not None else None
            observers = filter(None, [trace, use, *([] if guards is None else [check_indices, *guards])])
            try:
                with watching(*observers) if traces else _NOTHING, branches if may_branch else _NOTHING:
                    yield
            finally:
                if use is not None and use.is_ignored:
                    raise CannotRecover(_IGNORES_ITS_ARGUMENT) from None

        output = call_step(observed)
        call = StepCall(span, partial(run.batch.cut, *span), trace, self._context.options.weighting)
        call.branches = frozenset(branches.taken)
        if is_first:
            self._code, self._has_branches = frozenset(branches.functions), bool(branches.taken)
        if self._backward is not None and (loss := loss_of(output)) is not None:
            if loss.numel() != 1:
                raise CannotRecover(
                    f"The loss has the shape {tuple(loss.shape)}. Reduce it to a single number."
                )
            call.keep_loss(loss)
        call.keep(OUTPUT, output)
        call.keep(LOGGED, run.step.logged())
        return call

    def _finish(self, call: StepCall, looks: bool) -> None:
        if looks and not self._rollback.shares_state:
            changes = self._rollback.snapshot.changes().items()
            self._caches.update(one.place.pattern for _, one in changes if _is_librarys_cache(one))
            # A metric counts its updates, and the last call leaves that count as the whole batch would.
            call.keep_changes({name: one for name, one in changes if not _is_update_count(one)}, _copy)
        call.release()
        if self._rollback.injection.was_mistaken:
            self._rollback.injection.was_mistaken = False
            raise Restart("a list that seemed to note the batch sizes holds results")

    def _require_branches(self) -> None:
        """Check again, on the rows in question, if the step has gone a way that no comparison has."""
        if self.trust != "rules":
            return
        rules, calls = self.rules, self.calls
        new, mixed = rules.unseen_branches(calls)
        rarest = min(new | mixed, key=lambda one: sum(one in call.branches for call in calls), default=None)
        aim = next((call.span for call in calls if rarest in call.branches), None)
        is_settled = lambda: not any(rules.unseen_branches(calls))  # noqa: E731
        self.checker.require_again(aim is not None, False, is_settled, aim)
        # What is left depends on something that a check changes, such as random numbers or precision.
        rules.branches |= new
        is_explained = rules.draws_uniformly or bool(self._rollback.injection.caveats())
        if not self._context.ranks.any(bool(mixed) and not is_explained):
            return
        where = place_of(next(iter(mixed))) if mixed else "another rank"
        self._run.splitting.doubt = (
            f"its micro-batches took different branches ({where}), and the compared rows did not"
        )
        raise Restart("its micro-batches have taken different branches")

    def _joiner(self, loss: float | None) -> Joiner:
        return Joiner(
            self.rules, self.calls, self.layout([call.span for call in self.calls]), self.trust, loss
        )

    def _would_join(self, loss: float | None) -> bool:
        joiner = self._joiner(loss)
        joiner.join()
        unknown = joiner.failures.keys() - self.rules.wrong.keys()
        return not any(isinstance(self.rules.by_path.get(path), NumberRule) for path in unknown)

    def _write(self, name: str, value: Any, failed: Collection[str]) -> None:
        last = self.calls[-1]
        change = next(call.changes[name] for call in reversed(self.calls) if name in call.changes)
        has_failed = change.place.pattern in failed
        if has_failed and self.is_optional((STATE, change.place.pattern)):
            if change.place.pattern not in self._caches or is_metric(
                change.owner
            ):  # A layer's cache may stay as it is.
                change.write(without_unjoined(value))
        elif not has_failed and not (
            name in last.changes and are_equal(tree_of(value), tree_of(last.values[STATE][name]))
        ):
            change.write(value)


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
