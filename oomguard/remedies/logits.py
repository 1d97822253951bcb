"""Finds a language model's output layer, and has it return logits that are computed in chunks of tokens.

A contrastive loss's scores, of each embedding against all the others, are such logits too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from oomguard.errors import Restart
from oomguard.model_index import language_model_heads
from oomguard.operators import unobserved
from oomguard.paging.page_table import page_table_of
from oomguard.paging.scope import paging
from oomguard.remedies.blocks import Block
from oomguard.tensors import (
    PLAIN_TENSORS,
    Placeholder,
    function_name,
    is_dense,
    names,
    users_of,
    version,
    version_counter,
)

# Records calls that treat each row of a matrix on its own, and runs them a few rows at a time.


@dataclass(eq=False)
class Operand:
    """A tensor that a formula reads. If it is `by_row`, all dimensions but its last count the rows."""

    tensor: Tensor
    by_row: bool


class Modes(NamedTuple):
    """The modes under which a call was made, and under which it is made again."""

    device_type: str
    grad: bool
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device: torch.device) -> Modes:
        kind = device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return cls(kind, torch.is_grad_enabled(), autocast)

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A cast that autocast cached here would have no gradient, and later layers would be given it.
        autocast = torch.autocast(self.device_type, self.autocast, self.autocast is not None, False)
        with autocast, torch.set_grad_enabled(self.grad and torch.is_grad_enabled()):
            return function(*args, **kwargs)


@dataclass(eq=False)
class Call:
    """A function of operands, of other calls' results, and of constants."""

    function: Callable[..., Any]
    modes: Modes
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)


Formula = Operand | Call


def parts_of(formula: Formula, seen: dict[Formula, None] | None = None) -> list[Formula]:
    """Each part once, and before the calls that use it."""
    seen = {} if seen is None else seen
    if formula not in seen:
        for argument in (*formula.args, *formula.kwargs.values()) if isinstance(formula, Call) else ():
            if isinstance(argument, Formula):
                parts_of(argument, seen)
        seen[formula] = None
    return list(seen)


def operands_of(formula: Formula) -> list[Operand]:
    return [part for part in parts_of(formula) if isinstance(part, Operand)]


def rebuilt(formula: Formula, operand_for: Callable[[Operand], Any], call_for: Callable[..., Any]) -> Any:
    """Go through a formula from its operands up. `call_for` gets a call and its rebuilt arguments."""
    results: dict[Formula, Any] = {}

    def resolved(value: Any) -> Any:
        return results[value] if isinstance(value, Formula) else value

    for part in parts_of(formula):
        if isinstance(part, Operand):
            results[part] = operand_for(part)
        else:
            kwargs = {name: resolved(value) for name, value in part.kwargs.items()}
            results[part] = call_for(part, list(map(resolved, part.args)), kwargs)
    return results[formula]


def with_tensors(formula: Formula, tensor_for: Callable[[Operand], Tensor]) -> Formula:
    """The same calls on other tensors."""
    result: Formula = rebuilt(
        formula,
        lambda operand: Operand(tensor_for(operand), operand.by_row),
        lambda call, args, kwargs: replace(call, args=args, kwargs=kwargs),
    )
    return result


def computed(formula: Formula, rows_per_chunk: int) -> tuple[Tensor, ...]:
    """The formula's results, with their rows in one dimension. Backward computes each chunk again."""
    tensors = [_flat(one.tensor) if one.by_row else one.tensor for one in operands_of(formula)]
    nothing = torch.empty(0, device="cpu")
    skeleton = with_tensors(formula, lambda _: nothing)  # Or the graph would hold them after backward.
    results: tuple[Tensor, ...] = _InChunks.apply(skeleton, rows_per_chunk, *tensors)  # type: ignore[no-untyped-call]
    return results


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _run(formula: Formula, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    given = dict(zip(operands_of(formula), tensors, strict=True))
    result = rebuilt(
        formula, given.get, lambda call, args, kwargs: call.modes.call(call.function, args, kwargs)
    )
    return (result,) if isinstance(result, Tensor) else tuple(result)


def _chunks(formula: Formula, size: int, tensors: Sequence[Tensor]) -> Iterator[tuple[slice, list[Tensor]]]:
    pairs = [(tensor, one.by_row) for tensor, one in zip(tensors, operands_of(formula), strict=True)]
    for start in range(0, max(_count_rows(formula, tensors), 1), size):
        rows = slice(start, start + size)
        yield rows, [tensor[rows] if by_row else tensor for tensor, by_row in pairs]


def _count_rows(formula: Formula, tensors: Sequence[Tensor]) -> int:
    return next(len(tensor) for tensor, one in zip(tensors, operands_of(formula), strict=True) if one.by_row)


class _InChunks(torch.autograd.Function):
    """Runs a formula chunk by chunk, forward and backward. It saves only the operands."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, size: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.formula, ctx.size = formula, size
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        count, results = _count_rows(formula, tensors), list[Tensor]()
        for rows, chunk in _chunks(formula, size, tensors):
            for index, part in enumerate(_run(formula, chunk)):
                if index == len(results):
                    results.append(part.new_empty(count, *part.shape[1:]))
                results[index][rows] = part
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, operands = ctx.saved_tensors, operands_of(ctx.formula)
        needed = [index for index, needs in enumerate(ctx.needs_input_grad[2:]) if needs]
        sums: list[Tensor | None] = [None] * len(tensors)
        builds_graph = torch.is_grad_enabled()  # As for a gradient penalty.
        for rows, chunk in _chunks(ctx.formula, ctx.size, tensors):
            gradients = _gradients(
                ctx.formula, chunk, needed, [_rows(one, rows) for one in given], builds_graph
            )
            for index in needed:
                if (gradient := gradients.pop(0)) is not None:
                    sums[index] = _added(
                        sums[index], gradient, tensors[index], operands[index].by_row and rows
                    )
                del gradient
        return None, None, *sums


def _rows(tensor: Tensor | None, rows: slice) -> Tensor | None:
    return None if tensor is None else tensor[rows]


def _gradients(
    formula: Formula, chunk: list[Tensor], needed: list[int], given: list[Tensor | None], builds_graph: bool
) -> list[Tensor | None]:
    with torch.enable_grad():
        chunk = [one.view_as(one) if builds_graph else one.detach() for one in chunk]
        inputs = [chunk[index].requires_grad_() for index in needed]
        pairs = [(a, b) for a, b in zip(_run(formula, chunk), given, strict=True) if b is not None]
    if not (pairs := [(result, gradient) for result, gradient in pairs if result.requires_grad]):
        return [None] * len(needed)
    results, gradients = zip(*pairs, strict=True)
    return list(torch.autograd.grad(results, inputs, gradients, create_graph=builds_graph, allow_unused=True))


def _added(total: Tensor | None, gradient: Tensor, like: Tensor, rows: slice | bool) -> Tensor:
    """Put a chunk's gradient in its rows, or add it to the sum. 16 bits would lose much of a long sum."""
    if isinstance(rows, slice):
        total = torch.zeros_like(like) if total is None else total
        total[rows] = gradient
        return total
    if total is None:
        return gradient.to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
    return total + gradient if gradient.requires_grad else total.add_(gradient)


# Notices writes to the tensors that lazy logits read later than the step meant them to.

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WriteWatch:
    """A write through `.data`, such as a teacher's moving average, shows only in a checksum."""

    def __init__(self) -> None:
        self._versions: list[tuple[Tensor, int]] = []
        self._checksums = WeakIdKeyDictionary()

    def add(self, tensor: Tensor) -> None:
        self._versions.append((version_counter(tensor), version(tensor)))
        owner = tensor if tensor._base is None else tensor._base
        if owner not in self._checksums and owner.itemsize in _INTEGERS:
            self._checksums[owner] = _checksum(owner)

    def has_seen_a_write(self) -> bool:
        if any(version(counter) != before for counter, before in self._versions):
            return True
        return not all(torch.equal(_checksum(tensor), before) for tensor, before in self._checksums.items())


def _checksum(tensor: Tensor) -> Tensor:
    """A sum of integers is the same in any order, and needs no copy in a wider dtype."""
    integers = _INTEGERS[tensor.itemsize]
    with unobserved(), torch._C.DisableTorchFunction():
        return tensor.detach().view(integers).sum(dtype=integers)


# Logits that are not computed until they are used, and then a few tokens at a time.
#
# They hold a `Formula`. A call that treats each token on its own makes a longer formula, and a reduction over
# the vocabulary runs it in chunks. Any other call gets the whole logits for as long as it takes. If it would
# write to them or keep them, or their gradient is asked for, the batch starts again with ordinary logits.

_MAX_PARTS = 64  # Of one formula.
_ELEMENTWISE = names(
    "add sub mul div truediv neg abs exp log tanh sigmoid square pow clamp clip clamp_min clamp_max "
    "nan_to_num masked_fill where radd rsub rmul clone"
)
_CASTS = names("float double half bfloat16 to type detach data")  # These may return a view.
_RESHAPES = names("view reshape flatten unflatten squeeze unsqueeze contiguous")
_TRANSPOSES = names("transpose swapaxes permute movedim mT")
# Functions along one dimension, with the position of that argument. The first two keep its size.
_ALONG_VOCABULARY = dict.fromkeys(names("softmax log_softmax logsumexp sum mean argmax max amax gather"), 1)
_ALONG_VOCABULARY["topk"] = 2
_NEED_THE_REAL_TENSOR = names(
    "register_hook retain_grad grad backward requires_grad_ __setitem__ __set__ data_ptr untyped_storage "
    "storage __cuda_array_interface__"
)
UNKNOWN: Any = object()


class ForwardPass(Protocol):
    """What logits need from the call of the step that made them."""

    def tokens_per_chunk(self, tokens: int) -> int: ...

    def operand(self, tensor: Tensor, by_row: bool) -> Operand: ...

    def note(self, logits: LazyLogits) -> None: ...

    def give_up(self, because: str) -> NoReturn: ...


class LazyLogits(Placeholder):
    """A tensor whose last dimension, or second if `is_transposed`, is the vocabulary.

    Attributes:
        views: The living logits that would share memory with these, if they were real.
        has_outlived_step: The formula now reads copies of the parameters, and has no gradient.
    """

    formula: Formula
    forward_pass: ForwardPass
    views: WeakIdKeyDictionary
    is_transposed = has_outlived_step = False
    _own_node: object = None
    _value: Tensor | None = None  # Set once the step is over and something needs them whole.

    @classmethod
    def of(
        cls, formula: Formula, shape: Sequence[int], sample: Tensor, forward_pass: ForwardPass
    ) -> LazyLogits:
        """`sample` gives the dtype, the device, and whether they need a gradient."""
        logits = cls.shaped(shape, sample.dtype, sample.device)
        if sample.requires_grad:
            with torch.enable_grad():
                tensors = (operand.tensor for operand in operands_of(formula))
                logits = _Tripwire.apply([logits], forward_pass.give_up, *tensors)  # type: ignore[no-untyped-call]
        logits.formula, logits.forward_pass, logits._own_node = formula, forward_pass, logits.grad_fn
        logits.views = WeakIdKeyDictionary({logits: None})
        forward_pass.note(logits)
        return logits

    def on_use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # After the step nothing would catch an OOM, and these logits are known not to fit.
        with paging() if self.has_outlived_step else nullcontext():
            return self._use(function, args, kwargs)

    def _use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = function_name(function)
        found = [one for one in (*args, *kwargs.values()) if isinstance(one, LazyLogits)]
        if not self.has_outlived_step:
            if is_in_custom_function() and name == "clone":  # DDP's does this to the model's outputs.
                return self._view(
                    self.formula, self.shape, torch.empty(0, dtype=self.dtype, device=self.device)
                )
            if is_in_custom_function() or name in _NEED_THE_REAL_TENSOR:
                self.forward_pass.give_up(f"the step uses `{name}` on them, or a custom `autograd.Function`")
            if is_recomputed_later():
                self.forward_pass.give_up("the step uses them under a checkpoint of its own")
        can_follow = found and all(one._can_be_followed() for one in found)
        result = self._follow(name, function, args, kwargs) if can_follow else UNKNOWN
        return self._call_on_whole(name, function, args, kwargs) if result is UNKNOWN else result

    def on_hidden_use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self.has_outlived_step:
            self.forward_pass.give_up("the step hands them to code that the guard cannot follow")
        return self._call_on_whole("", function, args, kwargs)

    def _can_be_followed(self) -> bool:
        node = self.grad_fn
        has_other_node = node is not None and node is not self._own_node and "_DDPSink" not in node.name()
        if has_other_node and not self.has_outlived_step:
            self.forward_pass.give_up("the step passes them through a custom `autograd.Function`")
        return self._value is None and len(parts_of(self.formula)) < _MAX_PARTS

    def _follow(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The call's result, if it can be had without the whole logits."""
        is_first, stem = bool(args) and args[0] is self, name.strip("_")
        if function in (F.cross_entropy, F.nll_loss) and is_first and (self.ndim == 2 or self.is_transposed):
            return loss_in_chunks(function, self.formula, self._rows(), self.forward_pass, args[1], kwargs)
        if self.is_transposed or "out" in kwargs or (self.has_outlived_step and name.endswith("_")):
            return UNKNOWN
        if stem in _ELEMENTWISE and not (name.endswith("_") and not name.endswith("__")):
            return self._elementwise(function, args, kwargs)
        if not is_first:
            return UNKNOWN
        if stem in _ELEMENTWISE or (name.startswith("__i") and stem[1:] in _ELEMENTWISE):
            return self._in_place(
                getattr(Tensor, stem if stem in _ELEMENTWISE else f"__{stem[1:]}__"), args, kwargs
            )
        if name in _CASTS:
            return self._cast(Tensor.detach if name == "data" else function, args[1:], kwargs)
        if name in _RESHAPES | _TRANSPOSES:
            return self._rearranged(name, function, args[1:], kwargs)
        if name == "__getitem__":
            return self._indexed(args[1] if isinstance(args[1], tuple) else (args[1],))
        if name in _ALONG_VOCABULARY:
            return self._along_vocabulary(name, function, list(args), dict(kwargs))
        return UNKNOWN

    # Calls that make a longer formula.

    def _elementwise(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (recorded := self._recorded(function, args, kwargs)) is None:
            return UNKNOWN
        call, sample = recorded
        return self._derived(call, (*self._rows(), sample.shape[-1]), sample)

    def _in_place(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = self._elementwise(function, args, kwargs) if len(self.views) == 1 else UNKNOWN
        kept = ("shape", "dtype", "requires_grad")
        if result is UNKNOWN or any(getattr(result, name) != getattr(self, name) for name in kept):
            return UNKNOWN
        self.formula = result.formula
        return self

    def _cast(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        sample = function(self._sample(), *args, **kwargs)
        if not isinstance(sample, Tensor) or sample.device != self.device:
            return UNKNOWN
        same = Modes.now(self.device)._replace(grad=sample.requires_grad)
        formula = Call(Tensor.to if sample.requires_grad else _detached, same, (self.formula, sample.dtype))
        return (self._view if sample.dtype == self.dtype else self._derived)(formula, self.shape, sample)

    def _rearranged(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with torch._C._DisableTorchDispatch():
            blank = torch.empty(self.shape, dtype=self.dtype, device="meta")
            result = function(blank, *args, **kwargs)
        if name in _TRANSPOSES:  # Only as cross-entropy wants it: (batch, vocabulary, tokens).
            wanted = blank.movedim(-1, 1) if self.ndim > 2 else None
            if wanted is None or (result.shape, result.stride()) != (wanted.shape, wanted.stride()):
                return UNKNOWN
            return self._with_rows(lambda tensor: tensor, result.shape, is_transposed=True)
        if result.shape[-1:] != self.shape[-1:] or result.dtype != self.dtype:
            return UNKNOWN
        return self._with_rows(lambda tensor: tensor.reshape(*result.shape[:-1], tensor.shape[-1]))

    def _indexed(self, index: tuple[Any, ...]) -> Any:
        if any(
            isinstance(one, LazyLogits | list | tuple | bool) or hasattr(one, "__array_interface__")
            for one in index
        ):
            return UNKNOWN
        used = sum(one.ndim if _is_mask(one) else one is not None and one is not ... for one in index)
        reaches_vocabulary = used == self.ndim or any(one is ... for one in index[:-1])
        if not reaches_vocabulary:
            return self._with_rows(lambda tensor: tensor[index])
        if not isinstance(words := index[-1], slice):
            return UNKNOWN
        rows = self._with_rows(lambda tensor: tensor[(*index[:-1], slice(None))])
        formula = Call(Tensor.__getitem__, Modes.now(self.device), (rows.formula, (slice(None), words)))
        sample = rows._sample()[:, words]
        return self._view(formula, (*rows.shape[:-1], sample.shape[-1]), sample)

    def _along_vocabulary(self, name: str, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        position = _ALONG_VOCABULARY[name]
        given: Any = args if len(args) > position else kwargs
        dim = given[position] if given is args else kwargs.get("dim", -1 if name == "topk" else None)
        if type(dim) is not int or dim not in (-1, self.ndim - 1):
            return UNKNOWN
        given[position if given is args else "dim"] = -1
        others = [one for one in (*args[1:], *kwargs.values()) if isinstance(one, Tensor)]
        if any(one.shape[:-1] != self._rows() for one in others):  # `gather` does not broadcast.
            return UNKNOWN
        if name.endswith("softmax"):
            return self._elementwise(function, args, kwargs)
        if (recorded := self._recorded(function, args, kwargs)) is None:
            return UNKNOWN
        call, sample = recorded
        first = sample if isinstance(sample, Tensor) else sample[0]
        results = self._computed(call, first.requires_grad)
        return results[0] if isinstance(sample, Tensor) else type(sample)(results)

    def _recorded(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Call, Any] | None:
        """The call as a formula, and its result on one made-up row. None if it would add rows."""
        rows, values = self._rows(), [*args, *kwargs.values()]
        parts, samples = list(values), list(values)
        for index, value in enumerate(values):
            if isinstance(value, LazyLogits):
                if (
                    value.shape[:-1] != rows
                    or value.is_transposed
                    or value.forward_pass is not self.forward_pass
                ):
                    return None
                parts[index], samples[index] = value.formula, value._sample()
            elif isinstance(value, Tensor):
                pairs = zip(reversed(value.shape[:-1]), reversed(rows), strict=False)
                if (
                    value.ndim > self.ndim
                    or type(value) not in PLAIN_TENSORS
                    or any(a not in (1, b) for a, b in pairs)
                ):
                    return None
                by_row = value.ndim > 1 or self.ndim == 1 == value.ndim
                parts[index] = self.forward_pass.operand(value.expand(*rows, -1) if by_row else value, by_row)
                sample = value.new_zeros((1, value.shape[-1]) if by_row else value.shape)
                samples[index] = sample.requires_grad_(value.requires_grad)
        count = len(args)
        call = Call(
            function, Modes.now(self.device), parts[:count], dict(zip(kwargs, parts[count:], strict=True))
        )
        return call, function(*samples[:count], **dict(zip(kwargs, samples[count:], strict=True)))

    def _with_rows(
        self,
        rearrange: Callable[[Tensor], Tensor],
        shape: Sequence[int] | None = None,
        is_transposed: bool = False,
    ) -> LazyLogits:
        formula = with_tensors(self.formula, lambda one: rearrange(one.tensor) if one.by_row else one.tensor)
        rows = next(one.tensor.shape[:-1] for one in operands_of(formula) if one.by_row)
        sample = self._sample()[:]
        if not torch.is_grad_enabled():
            formula, sample = Call(Tensor.detach, Modes.now(self.device), (formula,)), sample.detach()
        view = self._view(formula, shape or (*rows, self.shape[-1]), sample)
        view.is_transposed = is_transposed
        return view

    def _derived(self, formula: Formula, shape: Sequence[int], sample: Tensor) -> LazyLogits:
        logits = LazyLogits.of(formula, shape, sample, self.forward_pass)
        logits.has_outlived_step = self.has_outlived_step
        return logits

    def _view(self, formula: Formula, shape: Sequence[int], sample: Tensor) -> LazyLogits:
        logits = self._derived(formula, shape, sample)
        logits.views = self.views
        self.views[logits] = None
        return logits

    def _rows(self) -> tuple[int, ...]:
        return (self.shape[0], *self.shape[2:]) if self.is_transposed else tuple(self.shape[:-1])

    def _sample(self) -> Tensor:
        needs_grad = self.requires_grad and not self.has_outlived_step
        return torch.zeros(1, self.shape[-1], dtype=self.dtype, device=self.device, requires_grad=needs_grad)

    # Calls that need values.

    def _computed(self, formula: Formula, needs_grad: bool) -> list[Tensor]:
        size = self.forward_pass.tokens_per_chunk(math.prod(self._rows()))
        with torch.set_grad_enabled(needs_grad and not self.has_outlived_step):
            results = computed(formula, size)
            # Unlike a view of a custom function's result, these may be written to.
            return [torch.ops.aten._unsafe_view(one, (*self._rows(), *one.shape[1:])) for one in results]

    def _whole(self) -> Tensor:
        self._can_be_followed()
        if self._value is not None:
            return self._value
        (whole,) = self._computed(self.formula, self.requires_grad)
        with torch.enable_grad():
            whole = whole.movedim(-1, 1) if self.is_transposed else whole
        self._value = whole if self.has_outlived_step else None
        return whole

    def _call_on_whole(self, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        wholes: dict[int, Tensor] = {}

        def whole_of(logits: LazyLogits) -> Tensor:
            if id(logits) not in wholes:
                wholes[id(logits)] = logits._whole()
            return wholes[id(logits)]

        args, kwargs = tree_map_only(LazyLogits, whole_of, (args, kwargs))
        before = list(map(version, wholes.values()))
        result = function(*args, **kwargs)
        was_written = before != list(map(version, wholes.values()))
        storages = [whole.untyped_storage() for whole in wholes.values()]
        del args, kwargs
        wholes.clear()
        if not self.has_outlived_step and (was_written or any(map(users_of, storages))):
            self.forward_pass.give_up(f"the step's `{name}` writes to them or keeps them")
        return result


def _is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)


def _detached(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.detach().to(dtype)


def is_in_custom_function() -> bool:
    """The `forward` of an `autograd.Function` runs with forward-mode gradients off, unlike `no_grad`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_recomputed_later() -> bool:
    """Whether this code runs under a checkpoint, and so must save the same tensors as it will without us."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return is_in_custom_function() or (hooks is not None and hooks[0].__module__ == "torch.utils.checkpoint")


class _Tripwire(torch.autograd.Function):
    """Gives lazy logits a place in the graph, where DDP looks for their parameters.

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
            ctx.give_up("the step hands them to code that the guard cannot follow")
        return (None,) * len(ctx.needs_input_grad)


def loss_in_chunks(
    function: Any,
    logits: Formula,
    rows: Sequence[int],
    forward_pass: ForwardPass,
    target: Tensor,
    options: Any,
) -> Any:
    """`F.cross_entropy` or `F.nll_loss`, for targets that are class indices."""
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    if type(target) is not Tensor or target.dtype != torch.int64 or target.shape != tuple(rows) or is_legacy:
        return UNKNOWN
    weight, reduction = options.get("weight"), options.get("reduction", "mean")
    modes, each = Modes.now(target.device), {**options, "reduction": "none"}
    targets = Call(Tensor.squeeze, modes, (forward_pass.operand(target.unsqueeze(-1), by_row=True), -1))
    (losses,) = computed(
        Call(function, modes, (logits, targets), each), forward_pass.tokens_per_chunk(target.numel())
    )
    if reduction == "none":
        return torch.ops.aten._unsafe_view(losses, target.shape)
    is_ignored = target.flatten() == options.get("ignore_index", -100)
    if weight is not None and reduction == "mean":
        return losses.sum() / (weight[target.flatten() * ~is_ignored] * ~is_ignored).sum()
    # This ends the graph as the whole loss would, which is where a split reads its denominator.
    return F.nll_loss(-losses.unsqueeze(-1), is_ignored * -100, reduction=reduction)


_MANY_SCORES = 4  # For each embedding, this many times its length.
_PRODUCTS = (Tensor.__matmul__, Tensor.matmul, torch.matmul, Tensor.mm, torch.mm)


class Heads:
    """The weights that map a hidden state to a vocabulary, and what the run has shown about their logits.

    Attributes:
        weights: By `id`. An embedding's counts too, since a model may multiply by it directly.
        defers: The logits may be computed only when they are used.
        defers_scores: So may the scores between embeddings.
        chunks_loss: The cross-entropy of ordinary logits may be computed in chunks.
        shortfall: Why one of those is false.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        embeddings = [one for one in modules if isinstance(one, nn.Embedding) and not one.sparse]
        self._modules: set[nn.Module] = {one for one in embeddings if one.num_embeddings > one.embedding_dim}
        self._modules.update(language_model_heads(modules))
        weights = filter(
            lambda one: one is not None, (one._parameters.get("weight") for one in self._modules)
        )
        self.weights: dict[int, Any] = {id(one): one for one in weights if type(one) in PLAIN_TENSORS}
        self._linears = {one for one in self._modules if isinstance(one, nn.Linear)}
        self.defers = self.defers_scores = self.chunks_loss = True
        self.shortfall: str | None = None

    def are_in(self, block: Block) -> bool:
        """Such a block must not be checkpointed, or it would compute the whole logits."""
        return any(not self._linears.isdisjoint(module.modules()) for module in block.modules())


class ChunkedHeads(TorchFunctionMode):
    """Makes the heads' logits lazy for one call of the step.

    Attributes:
        is_paused: An encoder is running, whose output must be real.
        follows_encoder: An encoder has run in chunks, so a large product may be one of its embeddings.
        products: How often a head has run, lazily or not.
    """

    def __init__(self, heads: Heads, chunks: int, keeps_logits: bool) -> None:
        super().__init__()
        self._heads, self._chunks, self._keeps_logits = heads, chunks, keeps_logits
        self._living = WeakIdKeyDictionary()
        self._writes = WriteWatch()
        self._fewest_tokens, self._is_over, self._restart = 4, False, ""
        self.has_chunked = self.is_paused = self.follows_encoder = False
        self._has_deferred = self._has_deferred_scores = False
        self.products = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            try:
                with self:
                    yield
            except Exception:
                if not self._restart:
                    raise
            if self._restart:  # The step may have caught the exception, or TorchScript reworded it.
                raise Restart(self._restart)
            if self._writes.has_seen_a_write():
                self.give_up("the step writes to them, or to what they are made from, after using them")
            if self._living and not self._keeps_logits:
                self.give_up("the evaluation step returns or keeps them")
            self._copy_what_they_read()
        finally:
            self._is_over, self._writes = True, WriteWatch()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = UNKNOWN, kwargs or {}
        if not torch.compiler.is_compiling():
            if func is F.linear and len(args) > 1:
                result = self._linear(*args, **kwargs)
            elif func in _PRODUCTS and len(args) == 2 and not kwargs and type(args[1]) is Tensor:
                is_head = id(args[1]._base) in self._heads.weights and args[1].ndim == 2
                result = self._linear(args[0], args[1].t()) if is_head else self._scores(*args)
            elif func is F.cross_entropy:
                result = self._cross_entropy(args[0], args[1], kwargs)
        return func(*args, **kwargs) if result is UNKNOWN else result

    # What the logits ask of this pass.

    def tokens_per_chunk(self, tokens: int) -> int:
        return max(-(-tokens // self._chunks), self._fewest_tokens)

    def operand(self, tensor: Tensor, by_row: bool) -> Operand:
        """It is read later than the step meant to, so a write in between must be ruled out or noticed."""
        if self._is_over or (tensor.is_inference() and not isinstance(tensor, nn.Parameter)):
            return Operand(tensor.clone(), by_row)
        self._writes.add(tensor)
        return Operand(tensor, by_row)

    def note(self, logits: LazyLogits) -> None:
        self._living[logits] = None

    def give_up(self, because: str) -> NoReturn:
        heads = self._heads
        if self._has_deferred_scores:  # If a head was at fault, the next attempt will show it.
            heads.defers_scores, what = False, "scores between the samples"
        else:
            heads.chunks_loss &= self._has_deferred
            heads.defers, what = False, "logits"
        heads.shortfall = f"The {what} could not be computed in chunks, because {because}."
        self._restart = "its logits are needed whole"
        raise Restart(self._restart)

    def _linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        own = self._heads.weights.get(id(weight), self._heads.weights.get(id(weight._base)))
        if own is None or weight.shape != own.shape or type(hidden) is not Tensor or hidden.is_nested:
            return UNKNOWN
        self.products += 1
        # Each chunk has a gradient of the weight's size, beside which fewer tokens would save nothing.
        self._fewest_tokens = max(self._fewest_tokens, min(weight.shape) // 8)
        if not (self._heads.defers and hidden.ndim > 1 and self._is_worth_chunking(hidden.shape[:-1])):
            return UNKNOWN
        self._has_deferred = True
        return self._lazy_product(hidden, weight, bias)

    def _scores(self, queries: Tensor, columns: Tensor) -> Any:
        are_matrices = all(
            type(one) is Tensor and is_dense(one) and one.ndim == 2 for one in (queries, columns)
        )
        if not (self.follows_encoder and self._heads.defers_scores and are_matrices):
            return UNKNOWN
        is_large = min(len(queries), columns.shape[1]) >= _MANY_SCORES * len(columns)
        if not (is_large and queries.is_floating_point() and self._is_worth_chunking(queries.shape[:1])):
            return UNKNOWN
        self._has_deferred_scores = True
        return self._lazy_product(queries, columns.t(), None)

    def _lazy_product(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LazyLogits:
        self.has_chunked = True
        row = hidden.new_zeros(1, hidden.shape[-1]).requires_grad_(hidden.requires_grad)
        sample = F.linear(row, weight[:1], None if bias is None else bias[:1])
        shared = [self.operand(one, by_row=False) for one in (weight, bias) if one is not None]
        formula = Call(F.linear, Modes.now(hidden.device), [self.operand(hidden, by_row=True), *shared])
        return LazyLogits.of(formula, (*hidden.shape[:-1], len(weight)), sample, self)

    def _cross_entropy(self, logits: Tensor, target: Tensor, options: dict[str, Any]) -> Any:
        """Even for logits that are held whole, this saves the two larger copies that the loss makes."""
        is_of_head = self.products and type(logits) is Tensor and logits.ndim > 1
        if not (is_of_head and self._heads.chunks_loss and self._is_worth_chunking(target.shape)):
            return UNKNOWN
        by_token = logits.movedim(1, -1)
        operand = self.operand(by_token, by_row=True)
        loss = loss_in_chunks(F.cross_entropy, operand, by_token.shape[:-1], self, target, options)
        self.has_chunked |= loss is not UNKNOWN
        return loss

    def _is_worth_chunking(self, rows: Sequence[int]) -> bool:
        is_transformed = torch._C._are_functorch_transforms_active()
        return math.prod(rows) > self._fewest_tokens and not (
            self.is_paused or is_transformed or is_recomputed_later()
        )

    def _copy_what_they_read(self) -> None:
        """Logits that outlive the step must not be computed from the parameters of a later one."""
        copies: dict[int, Tensor] = {}

        def copy_of(operand: Operand) -> Tensor:
            tensor = operand.tensor
            if id(tensor) not in copies:
                copy = page_table_of(tensor.device).pool.copy_of(tensor) if tensor.is_cuda else None
                copies[id(tensor)] = tensor.detach().clone() if copy is None else copy
            return copies[id(tensor)]

        formulas = [(logits, with_tensors(logits.formula, copy_of)) for logits in list(self._living)]
        for logits, formula in formulas:
            logits.formula, logits.has_outlived_step = formula, True
