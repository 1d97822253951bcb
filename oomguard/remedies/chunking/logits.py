"""Logits that are not computed until they are used, and then a few tokens at a time.

They hold a `Formula`. A call that treats each token on its own makes a longer formula, and a reduction over
the vocabulary runs it in chunks. Any other call gets the whole logits for as long as it takes. If it would
write to them or keep them, or their gradient is asked for, the batch starts again with ordinary logits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from oomguard.introspection.placeholder import Placeholder, name_of, names
from oomguard.introspection.tensors import PLAIN_TENSORS, users_of, version
from oomguard.paging.scope import paging
from oomguard.remedies.chunking.formula import (
    Call,
    Formula,
    Modes,
    Operand,
    computed,
    operands_of,
    parts_of,
    with_tensors,
)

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
        name = name_of(function)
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
