"""Cuts the arguments of a module's call into chunks of rows, and joins the outputs of those chunks."""

from __future__ import annotations

import gc
import pickle
import traceback
import weakref
from collections.abc import Callable, Collection, Hashable, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves

from oomguard.batches.tree import Path, build, field_name, is_atom, leaves, tree_of
from oomguard.diagnostics.recognise import is_oom
from oomguard.errors import CannotRecover, Restart
from oomguard.model_index import ModelIndex
from oomguard.operators import Run, unwatched, watching
from oomguard.remedies.blocks import Block
from oomguard.remedies.recompute import BlockState
from oomguard.snapshot.gradients import GradientHooks
from oomguard.snapshot.rng import RandomState, handle_of
from oomguard.split.calls import OUTPUT, Span, StepCall
from oomguard.split.check import Check, describe_error
from oomguard.split.comparison import CheckRequest, Weigh
from oomguard.split.differences import sampled_values
from oomguard.split.formula import SUM, Reduction, Total
from oomguard.split.observers import CheckPrecision, check_indices
from oomguard.split.rules import OutputLayout, Rules
from oomguard.tensors import PLAIN_TENSORS, Placeholder, is_dense, version

# Notices when a step relies on one output of an encoder being computed from another.
#
# That is no longer so once the chunks' outputs are joined. The values and the parameters' gradients stay
# right, but a hook, a write or `autograd.grad` on the earlier output would miss the later one.


def sources_of(output: Tensor, outputs: Collection[Tensor]) -> list[Tensor]:
    """Those of `outputs` that this one is computed from."""
    nodes: list[Any] = [one.grad_fn for one in outputs if one.grad_fn is not None]
    oldest = min((node._sequence_nr() for node in nodes), default=0)
    seen: set[Any] = set()
    waiting: list[Any] = [] if output.grad_fn is None else [output.grad_fn]
    while waiting:
        if (node := waiting.pop())._sequence_nr() > oldest:
            found = {source for source, _ in node.next_functions if source is not None} - seen
            seen |= found
            waiting += found
    return [one for one in outputs if one.grad_fn in seen]


class Link(torch.autograd.Function):
    """Puts a joined output after its sources in the graph. Backward reports whether those were touched."""

    @staticmethod
    def forward(ctx: Any, report: Callable[[bool], None], output: Tensor, *sources: Tensor) -> Tensor:
        ctx.report, ctx.sources = report, [(one, one._version) for one in sources]
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.report(
            any(one._backward_hooks or one.retains_grad or one._version != then for one, then in ctx.sources)
        )
        return None, gradient, *[None] * len(ctx.sources)


_MUCH_LARGER = 4  # An output field this many times the smallest is left out, until the step uses it.
USES_WHAT_WAS_LEFT_OUT = "it uses an output of an encoder that had been left out"


class NotChunkable(Exception):
    """The message says why, as the end of a sentence about the module."""


class Piece(NamedTuple):
    """The arguments for some of the rows, in containers of their own."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rows: int
    originals: dict[int, Tensor]  # By the id of each tensor in the arguments: the tensor that it came from.


class Result(NamedTuple):
    """What a module has returned for one piece."""

    rows: int
    tree: Any
    by_row: dict[Path, Tensor]
    others: dict[Path, Any]  # Plain values, and the originals of the arguments that it has passed through.
    filled: int | None  # The position of the argument that it has added entries to and returned.

    def layout(self) -> Hashable:
        """This is the same for results that can be joined."""
        shapes = tuple((path, tensor.shape[1:], tensor.dtype) for path, tensor in self.by_row.items())
        others = tuple(
            (path, id(one) if isinstance(one, Tensor) else repr(one)) for path, one in self.others.items()
        )
        return shapes, others, self.filled


class Arguments:
    """The arguments of one call. The first tensor gives the number of rows, and all that long are cut."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._tree = args, tree_of((args, kwargs))
        self._leaves = dict(leaves(self._tree, with_plain=True))
        self.tensors = list(
            {id(one): one for one in self._leaves.values() if isinstance(one, Tensor)}.values()
        )
        can_be_cut = all(_is_plain(one) or is_atom(one) for one in self._leaves.values())
        self.rows = next((len(one) for one in self.tensors if one.ndim), 0) if can_be_cut else 0
        # A list with an entry for each sample would have to be cut too, and cannot be told from any other.
        if any(isinstance(one, list) and len(one) == self.rows for one in (*args, *kwargs.values())):
            self.rows = 0

    def kind(self) -> Hashable:
        """Calls of the same kind need only one check."""
        return tuple((path, setting(one), self.has_rows(one)) for path, one in self._leaves.items())

    def has_rows(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:1] == (self.rows,)

    def piece(self, rows: int, tensors: Sequence[Tensor]) -> Piece:
        """The arguments with `tensors` in place of their own."""
        replaced = dict(zip(map(id, self.tensors), tensors, strict=True))
        args, kwargs = build(self._tree, lambda leaf: replaced.get(id(leaf), leaf))
        return Piece(args, kwargs, rows, dict(zip(map(id, tensors), self.tensors, strict=True)))

    def pieces(self, sizes: Sequence[int]) -> list[Piece]:
        columns = [
            one.split(list(sizes)) if self.has_rows(one) else [one] * len(sizes) for one in self.tensors
        ]
        return [self.piece(rows, tensors) for rows, *tensors in zip(sizes, *columns, strict=True)]

    def deliver(self, joined: Any, filled: int | None) -> Any:
        """A module that fills a dict and returns it, as sentence-transformers' do, fills the caller's."""
        if filled is None:
            return joined
        self._args[filled].update(joined)
        return self._args[filled]


def setting(value: Any) -> object:
    """What of a value may switch between two ways to compute: a flag, a name, a 0 or a 1, or its type."""
    is_switch = isinstance(value, str) or (isinstance(value, int | float) and value in (0, 1))
    return value if is_switch else type(value)


def call_on(piece: Piece, forward: Callable[..., Any]) -> Result:
    """Raises `NotChunkable` if the output is not made of rows, or the arguments have been changed."""
    before = _identities(piece)
    torch.clear_autocast_cache()  # Through a shared cast, the chunks' gradients would add up in 16 bits.
    try:
        output = forward(*piece.args, **piece.kwargs)
    finally:
        torch.clear_autocast_cache()
    is_filled = isinstance(output, MutableMapping)
    filled = next((index for index, one in enumerate(piece.args) if one is output and is_filled), None)
    after = _identities(piece)
    if before.keys() - after.keys() or any(
        path[:2] != (0, filled) for path, _ in after.items() - before.items()
    ):
        raise NotChunkable("it changes its arguments")
    result = Result(piece.rows, tree_of(output), {}, {}, filled)
    for path, leaf in leaves(result.tree, with_plain=True):
        if id(leaf) in piece.originals or is_atom(leaf):
            result.others[path] = piece.originals.get(id(leaf), leaf)
        elif _is_plain(leaf) and leaf.shape[:1] == (piece.rows,):
            result.by_row[path] = leaf
        else:
            raise NotChunkable(f"its {field_name(path, root='output')} does not have a row for each sample")
    return result


def _identities(piece: Piece) -> dict[Path, Hashable]:
    found = leaves(tree_of((piece.args, piece.kwargs)), with_plain=True)
    return {path: repr(leaf) if isinstance(leaf, str | int | float) else id(leaf) for path, leaf in found}


def _is_plain(value: Any) -> bool:
    """A subclass's attributes, such as a MONAI image's, would not survive being cut and joined."""
    return type(value) in PLAIN_TENSORS and is_dense(value)


class Unused(Placeholder):
    """Stands in for a large output, such as every token's hidden state, that the step seems not to use."""

    on_needed: Callable[[], None]

    def on_use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.on_needed()
        raise Restart(USES_WHAT_WAS_LEFT_OUT)


class JoinedOutput:
    """Collects the results of the chunks. Of large fields it keeps only those in `needed`."""

    def __init__(self, first: Result, needed: Collection[Path]) -> None:
        self._first, self._rows = first, 0
        sizes = {path: one.numel() for path, one in first.by_row.items() if one.is_floating_point()}
        large = {path for path, size in sizes.items() if size >= _MUCH_LARGER * max(min(sizes.values()), 1)}
        self._parts: dict[Path, list[Tensor]] = {p: [] for p in first.by_row if p in needed or p not in large}
        self.unused: list[tuple[Path, weakref.ref[Unused]]] = []
        self.add(first)

    def add(self, result: Result) -> None:
        if result.layout() != self._first.layout():
            raise NotChunkable("its outputs differ in shape or kind from chunk to chunk")
        self._rows += result.rows
        for path, parts in self._parts.items():
            tensor = result.by_row[path]
            # A view, such as the first token's hidden state, would keep all the others alive.
            parts.append(tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor)

    def parts(self) -> list[Tensor]:
        return [part for parts in self._parts.values() for part in parts]

    def build(self, on_needed: Callable[[Path], None], report: Callable[[bool], None]) -> Any:
        """`report` is for each `Link`."""
        first, joined = self._first, dict[int, Any]()
        kept = {id(first.by_row[path]): first.by_row[path] for path in self._parts}.values()
        for path in list(self._parts):
            parts = self._parts.pop(path)
            if id(first.by_row[path]) not in joined:
                joined[id(first.by_row[path])] = _joined(parts)
        sources = {id(one): sources_of(one, kept) for one in kept}
        for key in sorted(filter(sources.get, sources), key=lambda key: len(sources[key])):
            joined[key] = Link.apply(report, joined[key], *(joined[id(one)] for one in sources[key]))  # type: ignore[no-untyped-call]
        for path, leaf in leaves(first.tree):
            if path in first.others:
                joined[id(leaf)] = first.others[path]
            elif id(leaf) not in joined:
                unused = joined[id(leaf)] = Unused.shaped(
                    (self._rows, *leaf.shape[1:]), leaf.dtype, leaf.device
                )
                unused.on_needed = partial(on_needed, path)
                with torch._C.DisableTorchFunctionSubclass():
                    unused.requires_grad_(leaf.requires_grad)
                self.unused.append((path, weakref.ref(unused)))
        return build(first.tree, lambda leaf: joined[id(leaf)])


def _joined(parts: list[Tensor]) -> Tensor:
    """With the dimensions in the same order in memory, which the step's `view` may rely on."""
    first = parts[0]
    if first.is_contiguous():
        return torch.cat(parts)
    order = sorted(range(first.ndim), key=lambda dim: (dim > 0 or len(first) > 1, -first.stride()[dim]))
    joined = torch.cat([part.permute(order) for part in parts], order.index(0))
    return joined.permute([order.index(dim) for dim in range(first.ndim)])


# Watches a module's operators for whatever would happen once for each chunk, and not once for the batch.


class Effects:
    """Refuses collectives and writes to older tensors before they happen, and notes new tensors and draws.

    Attributes:
        draws: How many values random operators have returned.
        numbers_read: The floats that have gone from a tensor to Python, as by `item`.
    """

    def __init__(self) -> None:
        self.draws = 0
        self.numbers_read: set[str] = set()
        self._new: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    def has_left_tensors(self) -> bool:
        """Ask once the outputs are gone. What is left is in a list, a cache or some object of the step's."""
        if self._new:
            gc.collect()
        return bool(self._new)

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "c10d" in op.namespace:
            raise NotChunkable("it communicates with other ranks")
        if any(storage not in self._new for storage in _storages(_written(op, args, kwargs))):
            raise NotChunkable("it writes to its arguments, or to another tensor that outlives the call")
        result = run(op, args, kwargs)
        self._new.update(_storages(result) - _storages((args, kwargs)))
        if op is torch.ops.aten._local_scalar_dense.default and isinstance(result, float):
            self.numbers_read.add(repr(result))
        if op is torch.ops.aten.lift_fresh.default:  # This is all that `torch.tensor` shows.
            self._new.update(_storages(result))
        if torch.Tag.nondeterministic_seeded in op.tags and "dropout_state" not in op.__name__:
            drawn = tree_leaves(result)[0]
            self.draws += drawn.numel() if isinstance(drawn, Tensor) else 0
        return result


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if torch.Tag.inplace_view in op.tags:
        return []
    declared = op._schema.arguments
    given = dict(zip((one.name for one in declared), args, strict=False)) | kwargs
    return [given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write]


def _storages(values: Any) -> set[UntypedStorage]:
    tensors = (one for one in tree_leaves(values) if type(one) in PLAIN_TENSORS)
    return {one.untyped_storage() for one in tensors if is_dense(one)}


# Checks that a module treats each row on its own: the same rows together and apart give the same.

T = TypeVar("T")

_VALUES_OF_A_ROW = 64  # That are compared.
_ROWS_WITH_GRADIENTS = 3


class ModuleState(BlockState):
    """Tells whether a module has changed its attributes or tensors, or a list that its code appends to."""

    def __init__(self, block: Block) -> None:
        super().__init__((), block)
        self._watched = [
            one for one in (*self._tensors, *block.parameters()) if type(one) in (Tensor, torch.nn.Parameter)
        ]
        self._marks = self._read()

    def has_changed(self) -> bool:
        return any(saved.changes() for saved in self.containers) or self._read() != self._marks

    def undo(self) -> None:
        """Only the containers. The batch's snapshot restores the tensors."""
        for saved in self.containers:
            saved.write_back(saved.changes())

    def _read(self) -> bytes:
        """A write through `.data` shows only in the values. As bytes, NaN equals NaN."""
        readable = (one for one in self._watched if is_dense(one) and not one.is_meta)
        return pickle.dumps((list(map(version, self._watched)), sampled_values(readable)))


class EncoderSubject:
    """One call of a module as a `Subject` of the check. Its loss is a fixed pattern times its output.

    Attributes:
        effects: What the module has done besides returning its output.
    """

    def __init__(self, forward: Callable[..., Any], block: Block, arguments: Arguments) -> None:
        self._forward, self._block, self._arguments = forward, block, arguments
        self.effects = Effects()
        self._gradients: list[list[float]] = []
        # Of each call: its rows, the layout of its output, its draws, and the floats that went to Python.
        self._calls: list[tuple[int, Any, int, frozenset[str]]] = []

    def require_independence(self, model_index: ModelIndex, device: torch.device) -> None:
        """Raises `NotChunkable`. An OOM on two rows fails the attempt."""
        own = (handle_of(value) for one in self._block.module.modules() for value in vars(one).values())
        random = self._random = RandomState([device, *model_index.devices()], list(filter(None, own)))
        rows, trains = self._arguments.rows, torch.is_grad_enabled()
        first = min(_ROWS_WITH_GRADIENTS, rows - 1)
        task = CheckRequest(
            spans=[(0, first), (first, rows)],
            smallest=1,
            trains=trains,
            precision=CheckPrecision(model_index, device),
            random=lambda: random,
            compares_all_rows=True,
            may_take_groups=False,
        )
        check = Check(self, task, Rules(loss=Total((Reduction(SUM),)), loss_is_given=True), _attempt)
        try:
            with unwatched():
                finding = check.run()
        finally:
            random.restore()
        if finding.result == "not run" and check.error is not None:
            if is_oom(check.error):
                raise check.error
            raise NotChunkable(f"it raised an error on a few rows ({describe_error(check.error)})")
        if finding.result != "agrees":
            raise NotChunkable(
                "a sample's output or gradient depends on the other samples, or on their order"
            )
        self._require_same_effects()

    def call(self, span: Span, weigh: Weigh | None, data: Any = None, kept: Collection[str] = ()) -> StepCall:
        arguments, draws = self._arguments, self.effects.draws
        parts = [one[slice(*span)] if arguments.has_rows(one) else one for one in arguments.tensors]
        tensors = [
            one.detach().clone().requires_grad_(one.requires_grad and weigh is not None) for one in parts
        ]
        self.effects.numbers_read.clear()
        with torch.set_grad_enabled(weigh is not None), watching(check_indices, self.effects):
            result = call_on(arguments.piece(span[1] - span[0], tensors), self._forward)
        if self._random.python_has_drawn():
            raise NotChunkable(
                "it draws from Python's or NumPy's random numbers, which its samples may share"
            )
        self._calls.append(
            (result.rows, result.layout(), self.effects.draws - draws, frozenset(self.effects.numbers_read))
        )
        call = StepCall(span, lambda: None, None)
        call.keep(OUTPUT, {field_name(path): _thinned(one) for path, one in result.by_row.items()})
        if weigh is not None:
            self._add_gradients(result, tensors, span)
        call.release()
        return call

    def take_gradients(self) -> list[list[float]]:
        found, self._gradients = self._gradients, []
        return found or [[]]

    def layout(self, spans: Sequence[Span]) -> OutputLayout:
        return OutputLayout()

    def _add_gradients(self, result: Result, tensors: Sequence[Tensor], span: Span) -> None:
        """Those of the parameters add up. Of an argument with rows, the sum over its rows is compared."""
        outputs = [one for one in result.by_row.values() if one.requires_grad]
        leaves = [one for one in (*self._block.parameters(), *tensors) if one.requires_grad]
        if not outputs or not leaves:
            return
        given = [_pattern(one, span[0]) for one in outputs]
        with GradientHooks(leaves).muted():
            # The graph may go on into the step's, through a tensor that the step has put on the module.
            gradients = torch.autograd.grad(outputs, leaves, given, retain_graph=True, materialize_grads=True)
        with_rows = {
            id(copy)
            for copy, one in zip(tensors, self._arguments.tensors, strict=True)
            if self._arguments.has_rows(one)
        }
        pairs = zip(leaves, gradients, strict=True)
        found = sampled_values(
            (one.sum(0) if id(leaf) in with_rows else one.to_dense()).contiguous() for leaf, one in pairs
        )
        earlier = self._gradients or [[0.0] * len(values) for values in found]
        self._gradients = [
            list(map(sum, zip(*pair, strict=True))) for pair in zip(earlier, found, strict=True)
        ]

    def _require_same_effects(self) -> None:
        rows, layouts, draws, numbers = zip(*self._calls, strict=True)
        if len(set(layouts)) > 1:
            raise NotChunkable("the shape or kind of its output depends on the other samples")
        if len(set(numbers)) > 1:
            raise NotChunkable("it hands a number about its whole batch to Python")
        fewest, most = rows.index(min(rows)), rows.index(max(rows))
        if draws[fewest] * rows[most] > draws[most] * rows[fewest]:
            raise NotChunkable("it draws random numbers that all its samples share")


def _attempt(action: Callable[[], T]) -> T | Exception:
    try:
        return action()
    except (NotChunkable, Restart, CannotRecover):
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the call's tensors.
        return error


def _thinned(output: Tensor) -> Tensor:
    values = output.detach().reshape(len(output), -1)
    return values[:, :: values.shape[1] // _VALUES_OF_A_ROW | 1].clone()


def _pattern(output: Tensor, first_row: int) -> Tensor:
    """A gradient for the output whose values depend only on their place in the whole."""
    start = first_row * output[0].numel()
    places = torch.arange(start, start + output.numel(), device=output.device)
    return (places % 101).mul(2.4).cos().to(output.dtype).view(output.shape)
