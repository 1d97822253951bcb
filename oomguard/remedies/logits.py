"""A language model's logits are computed a few tokens at a time, and never held whole.

The model's head returns `LazyLogits`, which only record how they are made. Casts, slices and scaling make
that record longer. A reduction over the vocabulary, such as `cross_entropy`, runs it in chunks, which the
backward pass computes again. After any other use, or if they outlive the step, the batch starts again with
ordinary logits, and from then on only their cross-entropy runs in chunks.
"""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from oomguard.errors import RetryBatch
from oomguard.model_index import language_model_heads
from oomguard.remedies.recompute import Block, is_in_custom_function, is_recomputed_later
from oomguard.tensors import PLAIN_TENSORS, Placeholder, function_name, names
from oomguard.writes import checksum, version, version_counter

_PRODUCTS = (Tensor.__matmul__, Tensor.matmul, torch.matmul, Tensor.mm, torch.mm)
_ELEMENTWISE = names(
    "add radd sub rsub mul rmul div truediv neg abs exp log tanh sigmoid square pow clamp clip clamp_min "
    "clamp_max nan_to_num masked_fill where"
)
_CASTS = names("float double half bfloat16 to type type_as detach data clone contiguous")
_ALONG_VOCABULARY = names("softmax log_softmax gather logsumexp sum mean amax argmax")
_RESHAPES = names("view reshape flatten unflatten squeeze unsqueeze")
_TRANSPOSES = names("transpose swapaxes permute movedim mT")
_SPLITS = {"unbind": 1, "split": 2, "chunk": 2}  # With the position of `dim` among the arguments.
_MAX_OPERANDS = 64  # Logits that are used twice in one expression are also computed twice.
_CANNOT_FOLLOW = "the step hands them to TorchScript, a custom `autograd.Function` or a checkpoint of its own"


class Heads:
    """These are the weights that map a hidden state to a vocabulary, and what the run has shown of them.

    Attributes:
        weights: By `id`. An embedding's counts too, since a model may multiply by it directly.
        are_lazy: The logits may be `LazyLogits`.
        chunks_loss: The cross-entropy of ordinary logits may be computed in chunks.
        shortfall: Why one of those is false.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._linears = set(language_model_heads(modules))
        embeddings = (one for one in modules if isinstance(one, nn.Embedding) and not one.sparse)
        layers = [*self._linears, *(one for one in embeddings if one.num_embeddings > one.embedding_dim)]
        weights = (one._parameters.get("weight") for one in layers)
        self.weights: dict[int, Any] = {id(one): one for one in weights if type(one) in PLAIN_TENSORS}
        self.are_lazy = self.chunks_loss = True
        self.shortfall: str | None = None

    def are_in(self, block: Block) -> bool:
        """Such a block must not be checkpointed, or it would compute the whole logits."""
        return any(not self._linears.isdisjoint(module.modules()) for module in block.modules())


class ChunkedHeads(TorchFunctionMode):
    """This mode makes the heads' logits lazy for one call of the step.

    Attributes:
        living: The `LazyLogits` that are still alive.
        is_paused: An encoder is running, whose output must be real.
        products: How often a head has run, lazily or not.
    """

    def __init__(self, heads: Heads, chunks: int) -> None:
        super().__init__()
        self._heads, self._chunks, self._fewest_tokens = heads, chunks, 4
        self.living = WeakIdKeyDictionary()
        self._versions: list[tuple[Tensor, int]] = []
        self._checksums = WeakIdKeyDictionary()
        self.has_chunked = self.is_paused = self._was_lazy = self._has_given_up = False
        self.products = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with self:
                yield
        except Exception:
            if not self._has_given_up:
                raise
        if self._has_given_up:  # The step may have caught the exception, or TorchScript reworded it.
            raise RetryBatch("its logits are needed whole")
        if self._has_seen_a_write():
            self.give_up("the step writes to them, or to what they are made from, after using them")
        if self.living:  # It may be only a reference cycle that holds them.
            gc.collect()
        if self.living:
            self.give_up("the step returns or keeps them")

    def give_up(self, because: str) -> NoReturn:
        """Start the batch again with whole logits, or if they were whole already, with a whole loss."""
        self._heads.chunks_loss &= self._was_lazy
        self._heads.are_lazy, self._has_given_up = False, True
        self._heads.shortfall = f"The logits could not be computed in chunks, because {because}."
        raise RetryBatch("its logits are needed whole")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result: Tensor | None = None
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            if func is F.linear and len(args) > 1:
                result = self._lazy_logits(*args, **kwargs)
            elif func in _PRODUCTS and len(args) == 2 and not kwargs and type(args[1]) is Tensor:
                is_head = id(args[1]._base) in self._heads.weights and args[1].ndim == 2
                result = self._lazy_logits(args[0], args[1].t()) if is_head else None
            elif func is F.cross_entropy:
                result = self._loss_of_whole_logits(args[0], args[1], kwargs)
        return func(*args, **kwargs) if result is None else result

    def operand(self, tensor: Tensor, has_rows: bool) -> _Expression:
        """The tensor will be read later than the step meant to, so a write in between must be noticed."""
        if tensor.is_inference() and not isinstance(tensor, nn.Parameter):  # It has no version.
            tensor = tensor.clone()
        else:
            self._versions.append((version_counter(tensor), version(tensor)))
            if (base := tensor if tensor._base is None else tensor._base) not in self._checksums:
                self._checksums[base] = checksum(base)
        return _Expression((_Operand(tensor, has_rows),), next)

    def compute(self, expression: _Expression, needs_grad: bool) -> Tensor:
        """Return the expression's value, with its rows in one dimension."""
        keys = [(id(one.tensor), one.has_rows) for one in expression.operands]
        unique = dict(zip(keys, expression.operands, strict=True))  # A weight gets one gradient, not several.
        positions, evaluate = list(map(list(unique).index, keys)), expression.evaluate
        tensors = [one.reshape(-1, one.shape[-1]) if has_rows else one for one, has_rows in unique.values()]
        have_rows = [one.has_rows for one in unique.values()]
        tokens = len(tensors[have_rows.index(True)])
        size = max(-(-tokens // self._chunks), self._fewest_tokens)
        slices = [slice(start, start + size) for start in range(0, max(tokens, 1), size)]
        self.has_chunked = True
        with torch.set_grad_enabled(needs_grad):
            value: Tensor = _InChunks.apply(  # type: ignore[no-untyped-call]
                lambda chunk: evaluate(chunk[at] for at in positions), have_rows, slices, *tensors
            )
        return value

    def loss(
        self, function: Any, logits: Tensor, target: Tensor, options: Mapping[str, Any]
    ) -> Tensor | None:
        """Compute `F.cross_entropy` or `F.nll_loss`. Returns None unless the targets are class indices."""
        is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
        are_indices = type(target) is Tensor and target.dtype == torch.int64
        if is_legacy or not are_indices or target.shape != (logits.shape[0], *logits.shape[2:]):
            return None
        if isinstance(logits, LazyLogits):
            scores = logits.expression
        else:
            scores = self.operand(logits.movedim(1, -1), has_rows=True)
        targets = _recorded(Tensor.squeeze, (self.operand(target.unsqueeze(-1), has_rows=True), -1), {})
        each = _recorded(function, (scores, targets), {**options, "reduction": "none"})
        losses = self.compute(each, logits.requires_grad and torch.is_grad_enabled())
        weight, reduction = options.get("weight"), options.get("reduction", "mean")
        if reduction == "none":
            return _unflattened(losses, target.shape)
        is_ignored = target.flatten() == options.get("ignore_index", -100)
        if weight is not None and reduction == "mean":
            weights: Tensor = weight[target.flatten() * ~is_ignored] * ~is_ignored
            return losses.sum() / weights.sum()
        # This ends the graph as the whole loss would, which is where a split reads its denominator.
        return F.nll_loss(-losses.unsqueeze(-1), is_ignored * -100, reduction=reduction)

    def _lazy_logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> LazyLogits | None:
        own = self._heads.weights.get(id(weight), self._heads.weights.get(id(weight._base)))
        if own is None or weight.shape != own.shape or type(hidden) is not Tensor or hidden.is_nested:
            return None
        self.products += 1
        # Each chunk has a gradient of the weight's size, beside which fewer tokens would save nothing.
        self._fewest_tokens = max(self._fewest_tokens, min(weight.shape) // 8)
        if not (self._heads.are_lazy and self._is_worth_chunking(hidden.shape[:-1])):
            return None
        self._was_lazy = self.has_chunked = True
        sample = F.linear(_one_row_like(hidden), weight[:1], None if bias is None else bias[:1])
        shared = [self.operand(one, has_rows=False) for one in (weight, bias) if one is not None]
        product = _recorded(F.linear, [self.operand(hidden, has_rows=True), *shared], {})
        return LazyLogits.of(product, (*hidden.shape[:-1], len(weight)), sample, self)

    def _loss_of_whole_logits(self, logits: Tensor, target: Tensor, options: Any) -> Tensor | None:
        """Even for logits that are held whole, chunks save the two further copies that the loss makes."""
        is_of_head = self.products and type(logits) is Tensor and logits.ndim > 1
        if is_of_head and self._heads.chunks_loss and self._is_worth_chunking(target.shape):
            return self.loss(F.cross_entropy, logits, target, options)
        return None

    def _is_worth_chunking(self, rows: Sequence[int]) -> bool:
        must_be_real = self.is_paused or torch._C._are_functorch_transforms_active() or is_recomputed_later()
        return math.prod(rows) > self._fewest_tokens and not must_be_real

    def _has_seen_a_write(self) -> bool:
        """A write through `.data`, as to a teacher's moving average, shows only in a checksum."""
        if any(version(counter) != before for counter, before in self._versions):
            return True
        return not all(torch.equal(checksum(tensor), before) for tensor, before in self._checksums.items())


class LazyLogits(Placeholder):
    """This tensor has no memory. Its last dimension, or its second if `is_transposed`, is the vocabulary.

    Each private method below handles some calls, and returns None for one that needs the whole logits.
    """

    expression: _Expression
    is_transposed = False
    _mode: ChunkedHeads
    _own_node: object

    @classmethod
    def of(
        cls, expression: _Expression, shape: Sequence[int], sample: Tensor, mode: ChunkedHeads
    ) -> LazyLogits:
        """`sample` gives the dtype, the device, and whether they need a gradient."""
        logits = cls.shaped(shape, sample.dtype, sample.device)
        if sample.requires_grad:
            with torch.enable_grad():
                tensors = (operand.tensor for operand in expression.operands)
                logits = _GraphNode.apply([logits], mode.give_up, *tensors)  # type: ignore[no-untyped-call]
        logits.expression, logits._mode, logits._own_node = expression, mode, logits.grad_fn
        mode.living[logits] = None
        return logits

    def on_use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = function_name(function)
        if name == "clone" and is_in_custom_function():  # DDP's does this to the model's outputs.
            return self.of(self.expression, self.shape, _one_row_like(self).detach(), self._mode)
        lazy = [one for one in (*args, *kwargs.values()) if isinstance(one, LazyLogits)]
        if is_recomputed_later() or any(one._has_passed_custom_function() for one in lazy):
            self._mode.give_up(_CANNOT_FOLLOW)
        if (result := self._follow(name, function, args, kwargs)) is None:
            self._mode.give_up(f"the step uses `{name}` on them")
        return result

    def on_hidden_use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._mode.give_up(_CANNOT_FOLLOW)

    def _has_passed_custom_function(self) -> bool:
        node = self.grad_fn
        return node is not None and node is not self._own_node and "_DDPSink" not in node.name()

    def _follow(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_first = bool(args) and args[0] is self
        if function in (F.cross_entropy, F.nll_loss) and is_first and (self.ndim == 2 or self.is_transposed):
            return self._mode.loss(function, self, args[1], kwargs)
        if self.is_transposed or "out" in kwargs:
            return None
        if name.removeprefix("__").removesuffix("__") in _ELEMENTWISE or (is_first and name in _CASTS):
            return self._for_each_token(function, args, kwargs)
        if not is_first:
            return None
        if name in _ALONG_VOCABULARY:
            return self._along_vocabulary(name, function, args, kwargs)
        if name in _RESHAPES or name in _TRANSPOSES:
            return self._reshaped(name, function, args[1:], kwargs)
        if name == "__getitem__":
            return self._indexed(args[1] if isinstance(args[1], tuple) else (args[1],))
        if name in _SPLITS:
            dim = args[_SPLITS[name]] if len(args) > _SPLITS[name] else kwargs.get("dim", 0)
            if dim not in (-1, self.ndim - 1):
                return tuple(self._rearranged(lambda tensor: function(tensor, *args[1:], **kwargs)))
        return None

    def _for_each_token(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], reduces: bool = False
    ) -> Any:
        """Record a call that treats each token on its own. If it `reduces` the vocabulary, compute it."""
        rows = self.shape[:-1]

        def has_rows(tensor: Tensor) -> bool:
            return tensor.ndim >= min(self.ndim, 2)

        def keeps_the_rows(tensor: Tensor) -> bool:
            if isinstance(tensor, LazyLogits):
                is_short = len(tensor.expression.operands) < _MAX_OPERANDS
                return tensor.shape[:-1] == rows and is_short and not tensor.is_transposed
            sizes = zip(reversed(tensor.shape[:-1]), reversed(rows), strict=False)
            broadcasts = tensor.ndim <= self.ndim and all(own in (1, size) for own, size in sizes)
            return type(tensor) in PLAIN_TENSORS and broadcasts

        def expression_of(tensor: Tensor) -> _Expression:
            if isinstance(tensor, LazyLogits):
                return tensor.expression
            expanded = tensor.expand(*rows, -1) if has_rows(tensor) else tensor
            return self._mode.operand(expanded, has_rows(tensor))

        if not all(keeps_the_rows(one) for one in (*args, *kwargs.values()) if isinstance(one, Tensor)):
            return None
        # The call on one made-up row shows the result's dtype and width.
        row_args, row_kwargs = tree_map_only(
            Tensor, lambda one: _one_row_like(one) if has_rows(one) else one, (args, kwargs)
        )
        sample = function(*row_args, **row_kwargs)
        if not isinstance(sample, Tensor) or sample.device != self.device:
            return None
        expression = _recorded(function, *tree_map_only(Tensor, expression_of, (args, kwargs)))
        if reduces:
            value = self._mode.compute(expression, sample.requires_grad)
            return _unflattened(value, (*rows, *sample.shape[1:]))
        return self.of(expression, (*rows, sample.shape[-1]), sample, self._mode)

    def _along_vocabulary(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (args[1] if len(args) > 1 else kwargs.get("dim")) not in (-1, self.ndim - 1):
            return None
        others = [one for one in (*args[1:], *kwargs.values()) if isinstance(one, Tensor)]
        if any(one.shape[:-1] != self.shape[:-1] for one in others):  # `gather` does not broadcast.
            return None
        if len(args) > 1:  # A chunk has only two dimensions.
            args = (self, -1, *args[2:])
        else:
            kwargs = kwargs | {"dim": -1}
        return self._for_each_token(function, args, kwargs, reduces=not name.endswith("softmax"))

    def _reshaped(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Regroup the tokens, or put the vocabulary second as cross-entropy wants it."""
        with torch._C._DisableTorchDispatch():
            blank = torch.empty(self.shape, dtype=self.dtype, device="meta")
            result, wanted = function(blank, *args, **kwargs), blank.movedim(-1, min(1, self.ndim - 1))
        if name in _RESHAPES:
            if result.shape[-1:] != self.shape[-1:] or result.dtype != self.dtype:
                return None
            return self._rearranged(lambda tensor: [tensor.reshape(*result.shape[:-1], tensor.shape[-1])])[0]
        if self.ndim < 3 or (result.shape, result.stride()) != (wanted.shape, wanted.stride()):
            return None
        (same,) = self._rearranged(lambda tensor: [tensor])
        transposed = self.of(same.expression, result.shape, _one_row_like(same), self._mode)
        transposed.is_transposed = True
        return transposed

    def _indexed(self, index: tuple[Any, ...]) -> Any:
        """Pick tokens in any way, and words by a slice."""
        if not all(one is None or one is ... or type(one) in (int, slice, Tensor) for one in index):
            return None
        is_mask = [isinstance(one, Tensor) and one.dtype in (torch.bool, torch.uint8) for one in index]
        pairs = zip(index, is_mask, strict=True)
        dims = sum(one.ndim if masks else one is not None and one is not ... for one, masks in pairs)
        if dims < self.ndim and not any(one is ... for one in index[:-1]):
            return self._rearranged(lambda tensor: [tensor[index]])[0]
        if not isinstance(words := index[-1], slice):
            return None
        (tokens,) = self._rearranged(lambda tensor: [tensor[(*index[:-1], slice(None))]])
        return tokens._for_each_token(lambda logits: logits[:, words], (tokens,), {})

    def _rearranged(self, rearrange: Callable[[Tensor], Sequence[Tensor]]) -> list[LazyLogits]:
        """Move or pick the tokens, by doing so in each operand that has a row for each."""
        expression, sample = self.expression, _one_row_like(self)
        if not torch.is_grad_enabled():
            expression, sample = _recorded(Tensor.detach, (expression,), {}), sample.detach()
        pieces = [rearrange(one.tensor) for one in expression.operands if one.has_rows]
        results = []
        for tensors in zip(*pieces, strict=True):
            new = iter(tensors)
            operands = tuple(
                _Operand(next(new), True) if one.has_rows else one for one in expression.operands
            )
            shape = (*tensors[0].shape[:-1], self.shape[-1])
            results.append(self.of(_Expression(operands, expression.evaluate), shape, sample, self._mode))
        return results


class _GraphNode(torch.autograd.Function):
    """This gives lazy logits a place in the graph, where DDP looks for their parameters.

    Their own uses bypass this node, so a gradient arrives only from code that took them for real.
    """

    @staticmethod
    def forward(ctx: Any, logits: list[LazyLogits], give_up: Callable[[str], None], *_: Tensor) -> LazyLogits:
        ctx.give_up = give_up
        ctx.set_materialize_grads(False)
        return logits[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        if gradient is not None:
            ctx.give_up(_CANNOT_FOLLOW)
        return (None,) * len(ctx.needs_input_grad)


class _Operand(NamedTuple):
    """This is a tensor that an expression reads. If it `has_rows`, all dimensions but its last are tokens."""

    tensor: Tensor
    has_rows: bool


@dataclass(frozen=True)
class _Expression:
    """These are recorded calls. `evaluate` takes a chunk of each operand from an iterator, in turn.

    It holds no operand itself, so that the graph does not keep them alive after the backward pass.
    """

    operands: tuple[_Operand, ...]
    evaluate: Callable[[Iterator[Tensor]], Tensor]


def _recorded(function: Callable[..., Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Expression:
    """Record a call on expressions and constants, with the grad mode and the autocast that are on now."""
    values, count, keywords = [*args, *kwargs.values()], len(args), list(kwargs)
    operands = tuple(operand for one in values if isinstance(one, _Expression) for operand in one.operands)
    parts = [one.evaluate if isinstance(one, _Expression) else lambda _, one=one: one for one in values]
    kind = next(one.tensor.device.type for one in operands if one.has_rows)
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    had_grad = torch.is_grad_enabled()

    def evaluate(chunk: Iterator[Tensor]) -> Tensor:
        given = [part(chunk) for part in parts]
        # A cast that autocast cached here would have no gradient, and later layers would be given it.
        autocast = torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False)
        with autocast, torch.set_grad_enabled(had_grad and torch.is_grad_enabled()):
            return function(*given[:count], **dict(zip(keywords, given[count:], strict=True)))

    return _Expression(operands, evaluate)


class _InChunks(torch.autograd.Function):
    """This runs a function on some rows at a time, forward and backward. It saves only the inputs."""

    @staticmethod
    def forward(
        ctx: Any, function: Any, have_rows: list[bool], slices: list[slice], *tensors: Tensor
    ) -> Tensor:
        ctx.function, ctx.have_rows, ctx.slices = function, have_rows, slices
        ctx.save_for_backward(*tensors)
        return torch.cat([function(_chunk(tensors, have_rows, rows)) for rows in slices])

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        tensors, builds_graph = ctx.saved_tensors, torch.is_grad_enabled()  # As for a gradient penalty.
        needed = [index for index, needs in enumerate(ctx.needs_input_grad[3:]) if needs]
        sums: list[Tensor | None] = [None] * len(tensors)

        def add_gradients(rows: slice) -> None:
            with torch.enable_grad():
                chunk = _chunk(tensors, ctx.have_rows, rows)
                chunk = [one.view_as(one) if builds_graph else one.detach() for one in chunk]
                inputs = [chunk[index].requires_grad_() for index in needed]
                result = ctx.function(chunk)
            found = torch.autograd.grad(
                result, inputs, given[rows], create_graph=builds_graph, allow_unused=True
            )
            for index, gradient in zip(needed, found, strict=True):
                if gradient is None:
                    continue
                total = sums[index]
                if ctx.have_rows[index]:
                    total = torch.zeros_like(tensors[index]) if total is None else total
                    total[rows] = gradient
                elif total is None:  # 16 bits would lose much of a long sum.
                    total = gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
                else:
                    total = total + gradient if builds_graph else total.add_(gradient)
                sums[index] = total

        for rows in ctx.slices:
            add_gradients(rows)
        return None, None, None, *sums


def _chunk(tensors: Sequence[Tensor], have_rows: Sequence[bool], rows: slice) -> list[Tensor]:
    return [tensor[rows] if has_rows else tensor for tensor, has_rows in zip(tensors, have_rows, strict=True)]


def _one_row_like(tensor: Tensor) -> Tensor:
    row = torch.zeros(1, tensor.shape[-1], dtype=tensor.dtype, device=tensor.device)
    return row.requires_grad_(tensor.requires_grad)


def _unflattened(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Unlike a view of a custom function's result, this may be written to."""
    result: Tensor = torch.ops.aten._unsafe_view(tensor, shape)
    return result
