"""An encoder, which is a submodule that treats each sample on its own, can run a few samples at a time.

The outermost one is found by trying: a module that fails its check runs whole, and the modules inside it get
their turn. Besides mixing its samples, a module fails if it

- has a hook on one of its layers, which must see the whole batch once;
- changes its state or its arguments, runs a collective, or hands on a tensor other than by its output;
- draws random numbers that its samples share (LayerDrop, MixStyle), or any from Python or NumPy;
- has arguments or outputs without a row for each sample.
"""

from __future__ import annotations

import gc
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import _global_backward_hooks, _global_forward_hooks, _global_forward_pre_hooks
from torch.nn.parallel import DistributedDataParallel

from oomguard.backoff import Backoff
from oomguard.batches.tree import Path, field_name
from oomguard.caveats import Caveat
from oomguard.diagnostics.failure import clear_frames
from oomguard.diagnostics.recognise import is_oom
from oomguard.errors import CannotRecover, RetryBatch, describe_error
from oomguard.model_index import ModelIndex, hook_tables_of
from oomguard.objects import forget_oldest, is_metric
from oomguard.operators import Call, Run, storages_in, tensors_in, unwatched, watching
from oomguard.patching import routed
from oomguard.remedies.checkpointing import exempting
from oomguard.remedies.logits import ChunkedHeads
from oomguard.remedies.recompute import Block, BlockCalls, Forward, UnavailableTensor, is_recomputed_later
from oomguard.remedies.rows import Arguments, ChunkOutput, JoinedOutput, NotChunkable, setting, sum_in_float32
from oomguard.remedies.search import even_sizes
from oomguard.snapshot.gradients import ADDED_IN_HALF_PRECISION, GradientHooks
from oomguard.snapshot.snapshot import Snapshot
from oomguard.snapshot.walk import ModelCache, Reach
from oomguard.split.calls import OUTPUT, Span, StepCall
from oomguard.split.check import Check
from oomguard.split.comparison import CheckRequest, Weigh
from oomguard.split.differences import values_to_compare
from oomguard.split.findings import repeats
from oomguard.split.formula import SUM, Reduction, Total
from oomguard.split.observers import CheckPrecision, check_indices
from oomguard.split.rules import OutputLayout, Rules

T = TypeVar("T")

_MAX_KINDS = 16  # Of calls, for each module. The oldest is forgotten, and checked again.
_VALUES_OF_A_ROW = 64  # That a check compares.
_ROWS_WITH_GRADIENTS = 3
_USES_WHAT_WAS_LEFT_OUT = "it uses an output of an encoder that had been left out"
# Threads that evaluate share the modules, so only one of them may patch those at a time.
_PATCHING = threading.Lock()


class Encoder(Block):
    """This is a module that might be chunked, with what the run has shown about it.

    Attributes:
        needed: The large fields of its output that the step uses.
        shortfall: Why it last ran whole, for the diagnosis.
        caveat: It has failed a repeated check, after batches that relied on the one before.
    """

    def __init__(self, model_index: ModelIndex, module: nn.Module) -> None:
        super().__init__(model_index.path_of(module), module)
        self.model_index, self._modules = model_index, list(module.modules())
        self._norms = [one for one in self._modules if isinstance(one, _BatchNorm)]
        # By the kind of call: whether it passed its last check, and when the next is due.
        self._checked: dict[Hashable, tuple[bool, Backoff]] = {}
        self._needs_second_check = self._is_ruled_out = False
        self.needed: set[Path] = set()
        self.shortfall: str | None = None
        self.caveat: Caveat | None = None

    def may_be_independent(self) -> bool:
        has_batch_norm = any(one.training or one.running_mean is None for one in self._norms)
        return not (self._is_ruled_out or has_batch_norm)

    def can_be_chunked(self, check: _IndependenceCheck, heads: ChunkedHeads) -> bool:
        """Run the check if it is due. A change in a flag, such as `training`, makes it due at once."""
        hooks = chain.from_iterable(map(hook_tables_of, self._modules[1:]))  # Its own run outside `forward`.
        if _global_forward_hooks or _global_forward_pre_hooks or _global_backward_hooks or any(hooks):
            self._runs_whole("hooks on its layers would see each chunk")
            return False
        values = (value for module in self._modules for value in vars(module).values())
        settings = tuple(setting(value) for value in values if isinstance(value, str | int | float))
        kind = check.arguments.kind(), settings, torch.is_grad_enabled()
        has_passed, schedule = self._checked.get(kind, (False, None))
        if schedule is not None and not self._needs_second_check and not schedule.due():
            return has_passed
        products = heads.products
        reason, has_left_tensors = check.run(), check.has_left_tensors()
        # It may only have filled a cache. If so, a second check leaves nothing.
        self._needs_second_check = has_left_tensors and not (reason or self._needs_second_check)
        if self._needs_second_check:
            raise RetryBatch(f"the check of `{self.name}` has left tensors behind")
        if has_left_tensors and reason is None:
            reason = "it hands on tensors in another way than by its output"
        passes = reason is None and heads.products == products  # Logits are better left to their head.
        self._checked[kind] = passes, schedule or repeats()
        forget_oldest(self._checked, _MAX_KINDS)
        if reason is not None:
            self._runs_whole(reason)
            if has_passed:
                text = f"`{self.name}` ran in chunks until a repeated check found that {reason}."
                self.caveat = Caveat("chunking_unchecked", text, "It runs whole from now on.")
            if has_left_tensors or check.may_have_affected_step:
                self.refuse(reason)  # For good, or a step that calls it often would start again without end.
        return passes

    def rule_out(self, because: str) -> None:
        self._is_ruled_out = True
        self._runs_whole(because)

    def refuse(self, because: str, partly_updated: bool = False) -> NoReturn:
        """Never chunk it again, and start the batch again."""
        self.rule_out(because)
        if partly_updated:
            raise CannotRecover(f'{self.shortfall} Take "chunking" out of `remedies`.', partly_updated=True)
        raise RetryBatch(f"`{self.name}` cannot run in chunks")

    def _runs_whole(self, because: str) -> None:
        self.shortfall = f"`{self.name}` could not run in chunks, because {because}."


def find_encoders(model_index: ModelIndex) -> list[Encoder]:
    """List the modules that have several layers with parameters, the outer ones first."""
    if any(len(wrapper.device_ids) > 1 for wrapper in model_index.data_parallel_wrappers()):
        return []  # Each GPU's replica would call the first GPU's patched `forward`.
    return [Encoder(model_index, module) for module in model_index.modules if _might_be_encoder(module)]


def _might_be_encoder(module: nn.Module) -> bool:
    inside = list(module.modules())
    if isinstance(module, torch.jit.ScriptModule) or type(module).forward is nn.Module.forward:
        return False
    counts_calls = any(is_metric(one) or isinstance(one, DistributedDataParallel) for one in inside)
    return not counts_calls and sum(bool(one._parameters) for one in inside) > 1


class ChunkedEncoders:
    """This patches the encoders for one call of the step.

    With `nests`, the blocks inside a chunk are checkpointed too, if that remedy is on.
    """

    def __init__(
        self, chunks: int, nests: bool, heads: ChunkedHeads, calls: BlockCalls, devices: list[torch.device]
    ) -> None:
        self._chunks, self._nests = chunks, nests
        self._heads, self._calls, self._devices = heads, calls, devices
        self._thread = threading.get_ident()
        self._left_out: list[tuple[Encoder, Path, weakref.ref[Tensor]]] = []
        self.has_chunked = self._must_restart = self._is_over = False

    @contextmanager
    def active(self, encoders: Sequence[Encoder]) -> Iterator[None]:
        with ExitStack() as stack:
            if _PATCHING.acquire(blocking=False):
                stack.callback(_PATCHING.release)
                for encoder in filter(Encoder.may_be_independent, encoders):
                    stack.enter_context(routed(encoder.module, "forward", self._call, encoder))
            try:
                yield
            except Exception as error:
                if self._must_restart:  # TorchScript turns a `RetryBatch` into an error of its own.
                    raise RetryBatch(_USES_WHAT_WAS_LEFT_OUT) from error
                raise
        self._is_over = True
        for encoder, path, stand_in in self._left_out:
            if stand_in() is not None:  # It has outlived the step, and may be read later.
                encoder.needed.add(path)
                self._must_restart = True
        if self._must_restart:
            raise RetryBatch(_USES_WHAT_WAS_LEFT_OUT)

    def _call(self, encoder: Encoder, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread or self._heads.is_paused or is_recomputed_later():
            return forward(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        if arguments.rows < 2 or torch._C._are_functorch_transforms_active():
            return forward(*args, **kwargs)
        inner = forward if self._nests else partial(_without_checkpointing, forward)
        self._heads.is_paused = True
        try:
            if encoder.can_be_chunked(
                _IndependenceCheck(encoder, inner, arguments, self._devices), self._heads
            ):
                return self._in_chunks(encoder, inner, arguments, args)
        finally:
            self._heads.is_paused = False
        return forward(*args, **kwargs)

    def _in_chunks(
        self, encoder: Encoder, forward: Forward, arguments: Arguments, args: Sequence[Any]
    ) -> Any:
        self.has_chunked = True
        chunks = arguments.cut(even_sizes(arguments.rows, min(self._chunks, arguments.rows)))
        run = partial(arguments.call, partial(self._calls.run, encoder, forward))
        try:
            joined = JoinedOutput(first := run(chunks[0]), encoder.needed)
            for chunk in chunks[1:]:
                joined.add(run(chunk))
        except NotChunkable as error:
            encoder.refuse(str(error))
        if len(chunks) > ADDED_IN_HALF_PRECISION:
            sum_in_float32(chain.from_iterable(joined.parts.values()), encoder.parameters(), self._calls)
        stand_in = partial(self._stand_in, encoder, arguments.rows)
        output = joined.build(stand_in, partial(self._on_derived_gradient, encoder))
        if first.filled is None:
            return output
        args[first.filled].update(output)  # sentence-transformers' modules fill a dict, and return it.
        return args[first.filled]

    def _stand_in(self, encoder: Encoder, rows: int, path: Path, chunk: Tensor) -> Tensor:
        def on_use() -> NoReturn:
            encoder.needed.add(path)
            self._must_restart = True
            raise RetryBatch(_USES_WHAT_WAS_LEFT_OUT)

        stand_in = UnavailableTensor.like(chunk, (rows, *chunk.shape[1:]), on_use)
        self._left_out.append((encoder, path, weakref.ref(stand_in)))
        return stand_in

    def _on_derived_gradient(self, encoder: Encoder, source_was_touched: bool) -> None:
        """A gradient that arrives before the step is over may be on its way to `autograd.grad`'s caller."""
        if source_was_touched or not self._is_over:
            encoder.refuse("the step relies on one of its outputs being computed from another")


def _without_checkpointing(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with exempting(lambda block: True):
        return forward(*args, **kwargs)


class _Effects(NamedTuple):
    """This is what one call in a check has done besides computing its output."""

    rows: int
    layout: Hashable
    draws: int  # How many values random operators have returned.
    numbers_read: frozenset[str]  # The floats that have gone from a tensor to Python, as by `item`.


class _IndependenceCheck:
    """This makes one call of a module a `Subject` of the split check, with a fixed gradient for its output.

    It also watches the operators for whatever would happen once for each chunk, and not once for the batch.

    Attributes:
        may_have_affected_step: The calls have changed some state, or have handed a number to Python.
    """

    def __init__(
        self, encoder: Encoder, forward: Forward, arguments: Arguments, devices: list[torch.device]
    ) -> None:
        self._encoder, self._forward, self.arguments, self._devices = encoder, forward, arguments, devices
        self.may_have_affected_step = False
        self._new_storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._draws, self._numbers_read = 0, set[str]()
        self._effects: list[_Effects] = []
        self._gradients: list[list[float]] = []

    def run(self) -> str | None:
        """Say why the module cannot be chunked. None if it can. An OOM on two rows fails the attempt."""
        module, reason = self._encoder.module, None
        snapshot = Snapshot(ModelCache(ModelIndex(module)), type(module).forward, {}, Reach(), self._devices)
        self._random = snapshot.random
        try:
            self._compare()
        except NotChunkable as error:
            reason = str(error)
        finally:
            snapshot.random.restore()
            changes = snapshot.changes()  # `restore` would move versions that the step's graph relies on.
            for undo in filter(None, (change.undo for change in changes.values())):
                undo()
        self.may_have_affected_step |= bool(changes)
        return "each call changes its state" if changes else reason

    def has_left_tensors(self) -> bool:
        """Tell whether a tensor that the calls made is still held, by a list, a cache or some object."""
        if self._new_storages:
            gc.collect()
        return bool(self._new_storages)

    def _compare(self) -> None:
        first = min(_ROWS_WITH_GRADIENTS, self.arguments.rows - 1)
        request = CheckRequest(
            spans=[(0, first), (first, self.arguments.rows)],
            smallest=1,
            trains=torch.is_grad_enabled(),
            precision=CheckPrecision(self._encoder.model_index, self._devices[0]),
            random=lambda: self._random,
            compares_all_rows=True,
            may_take_groups=False,
        )
        check = Check(self, request, Rules(loss=Total((Reduction(SUM),)), loss_is_given=True), _attempt)
        with unwatched():
            finding = check.run()
        if finding.result == "not run" and check.error is not None:
            if is_oom(check.error):
                raise check.error
            raise NotChunkable(f"it raised an error on a few rows ({describe_error(check.error)})")
        if finding.result != "agrees":
            raise NotChunkable(
                "a sample's output or gradient depends on the other samples, or on their order"
            )
        if len({one.layout for one in self._effects}) > 1:
            raise NotChunkable("the shape or kind of its output depends on the other samples")
        if len({one.numbers_read for one in self._effects}) > 1:
            raise NotChunkable("it hands a number about its whole batch to Python")
        fewest, *_, most = sorted(self._effects, key=lambda one: one.rows)
        if fewest.draws * most.rows > most.draws * fewest.rows:
            raise NotChunkable("it draws random numbers that all its samples share")

    def _observe(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Refuse collectives and writes to older tensors before they happen, and note the other effects."""
        call = Call(op, args, kwargs)
        if call.traits.collective:
            raise NotChunkable("it communicates with other ranks")
        written = [] if torch.Tag.inplace_view in op.tags else storages_in(call.targets())
        if any(storage not in self._new_storages for storage in written):
            raise NotChunkable("it writes to its arguments, or to another tensor that outlives the call")
        result = run(op, args, kwargs)
        is_from_list = op is torch.ops.aten.lift_fresh.default  # This is all that `torch.tensor` shows.
        older = [] if is_from_list else storages_in([args, kwargs])
        self._new_storages.update(set(storages_in([result])).difference(older))
        if op is torch.ops.aten._local_scalar_dense.default and isinstance(result, float):
            self._numbers_read.add(repr(result))
            self.may_have_affected_step = True
        if call.traits.is_random and "dropout_state" not in op.__name__:
            self._draws += sum(drawn.numel() for drawn in tensors_in([result])[:1])
        return result

    # What the split check asks of its subject.

    def call(self, span: Span, weigh: Weigh | None, data: Any = None, kept: Collection[str] = ()) -> StepCall:
        arguments, trains = self.arguments, weigh is not None
        parts = [one[slice(*span)] if arguments.has_rows(one) else one for one in arguments.tensors]
        tensors = [one.detach().clone().requires_grad_(one.requires_grad and trains) for one in parts]
        self._draws, self._numbers_read = 0, set()
        with torch.set_grad_enabled(trains), watching(check_indices, self._observe):
            output = arguments.call(self._forward, tensors)
        if self._random.python_has_drawn():
            raise NotChunkable(
                "it draws from Python's or NumPy's random numbers, which its samples may share"
            )
        self._effects.append(
            _Effects(output.rows, output.layout(), self._draws, frozenset(self._numbers_read))
        )
        call = StepCall(span, lambda: None, None)
        call.keep(OUTPUT, {field_name(path): _thinned(one) for path, one in output.by_row.items()})
        if trains:
            self._add_gradients(output, tensors, span[0])
        call.release()
        return call

    def take_gradients(self) -> list[list[float]]:
        found, self._gradients = self._gradients, []
        return found or [[]]

    def layout(self, spans: Sequence[Span]) -> OutputLayout:
        return OutputLayout()

    def _add_gradients(self, output: ChunkOutput, tensors: Sequence[Tensor], first_row: int) -> None:
        """Those of the parameters add up. Of an argument with rows, the sum over its rows is compared."""
        outputs = [one for one in output.by_row.values() if one.requires_grad]
        leaves = [one for one in (*self._encoder.parameters(), *tensors) if one.requires_grad]
        if not outputs or not leaves:
            return
        given = [_fixed_gradient(one, first_row) for one in outputs]
        with GradientHooks(leaves).muted():
            # The graph may go on into the step's, through a tensor that the step has put on the module.
            gradients = torch.autograd.grad(outputs, leaves, given, retain_graph=True, materialize_grads=True)
        pairs = zip(tensors, self.arguments.tensors, strict=True)
        with_rows = {id(copy) for copy, one in pairs if self.arguments.has_rows(one)}
        found = values_to_compare(
            (one.sum(0) if id(leaf) in with_rows else one.to_dense()).contiguous()
            for leaf, one in zip(leaves, gradients, strict=True)
        )
        if self._gradients:
            found = [list(map(operator.add, *pair)) for pair in zip(self._gradients, found, strict=True)]
        self._gradients = found


def _attempt(action: Callable[[], T]) -> T | Exception:
    try:
        return action()
    except (NotChunkable, RetryBatch, CannotRecover):
        raise
    except Exception as error:
        clear_frames(error)  # They hold the call's tensors.
        return error


def _thinned(output: Tensor) -> Tensor:
    values = output.detach().reshape(len(output), -1)
    return values[:, :: values.shape[1] // _VALUES_OF_A_ROW | 1].clone()


def _fixed_gradient(output: Tensor, first_row: int) -> Tensor:
    """Make a gradient for the output whose values depend only on their place in the whole batch."""
    start = first_row * output[0].numel()
    places = torch.arange(start, start + output.numel(), device=output.device)
    return (places % 101).mul(2.4).cos().to(output.dtype).view(output.shape)
