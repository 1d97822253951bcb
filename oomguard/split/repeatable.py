"""Make a step repeatable whichever way its batch is cut, so that two cuts can be compared.

A fixed seed would not do: it gives a sample other noise once the sample has another position.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from oomguard.model_index import ModelIndex
from oomguard.operators import Run, arguments_of, name_of, watching
from oomguard.patching import patched
from oomguard.split.differences import DOUBLE, HALF, ROUGH_SINGLE, SINGLE, Tolerance
from oomguard.tensors import PLAIN_TENSORS, is_dense

# What uniform random numbers become. The second makes `rand() < 0.15` pick some targets.
QUANTILES = (0.5, 0.01)
# Operators that add up many numbers, in an order that may depend on the number of rows.
_SUMMING = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "linear", "convolution", "sum", "mean"}
# The switches for precision belong to the process, so two threads must not change and restore them at once.
_LOCK = threading.RLock()


class CheckPrecision:
    """Runs the passes of one check without TF32, and without autocast for as long as the step allows that."""

    def __init__(
        self, model_index: ModelIndex, device: torch.device, on_any_rank: Callable[[bool], bool] = bool
    ) -> None:
        self._model_index, self._device, self._on_any_rank = model_index, device, on_any_rank
        self._allows_autocast = self._step_wants_autocast = False

    def allow_autocast(self) -> bool:
        """Some kernels take only half precision, which also needs less room. False if nothing changes."""
        is_change = not self._allows_autocast and self._on_any_rank(self._step_wants_autocast)
        self._allows_autocast |= is_change
        return is_change

    @contextmanager
    def repeatable(self, quantile: float = QUANTILES[0]) -> Iterator[Repeatable]:
        """Run the step uncompiled and with constant random numbers. Half-precision models keep autocast."""
        mode, parameters = Repeatable(quantile, self._device), self._model_index.parameters()
        has_half = any(one.is_floating_point() and one.element_size() < 4 for one in parameters)
        with _LOCK, ExitStack() as undo:
            _turn_off_tf32(undo)
            _set(torch.backends.cudnn, "benchmark", False, undo)  # It would time each of the check's shapes.
            if not (self._allows_autocast or has_half):
                self._turn_off_autocast(undo)
            with watching(mode):
                yield mode

    def _turn_off_autocast(self, undo: ExitStack) -> None:
        """Also keeps the step from turning it on again."""
        set_enabled: Callable[..., None] = torch.set_autocast_enabled

        def keep_off(*args: Any) -> None:
            *device, enabled = args
            # The check runs on this thread, and on autograd's while those work for this one.
            if enabled and torch._C._len_torch_dispatch_stack():
                self._step_wants_autocast, enabled = True, False
            set_enabled(*device, enabled)

        was_enabled = torch.is_autocast_enabled(self._device.type)
        self._step_wants_autocast |= was_enabled
        undo.callback(set_enabled, self._device.type, was_enabled)
        set_enabled(self._device.type, False)
        undo.enter_context(patched(torch, "set_autocast_enabled", keep_off))


def _turn_off_tf32(undo: ExitStack) -> None:
    """torch has old and new switches for this, and raises an error if it reads two that disagree."""
    backends: Any = torch.backends
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:
        _set(backends.cuda.matmul, "fp32_precision", "ieee", undo)
    else:
        if precision != "highest":
            mkldnn = backends.mkldnn.matmul  # The old switch sets this one too.
            undo.callback(setattr, mkldnn, "fp32_precision", mkldnn.fp32_precision)
            undo.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    try:
        _set(backends.cudnn, "allow_tf32", False, undo)
    except RuntimeError:
        _set(backends.cudnn.conv, "fp32_precision", "ieee", undo)
        _set(backends.cudnn.rnn, "fp32_precision", "ieee", undo)


def _set(owner: Any, name: str, value: object, undo: ExitStack) -> None:
    if (before := getattr(owner, name)) != value:
        undo.callback(setattr, owner, name, before)
        setattr(owner, name, value)


class Repeatable:
    """An observer that makes random operators return constants, and notes the dtypes of the step."""

    def __init__(self, quantile: float, device: torch.device) -> None:
        self._quantile, self._device = quantile, device
        self.still_random = False  # An operator has drawn numbers that could not be made constant.
        self.permuted: set[int] = set()  # The lengths of the permutations that were drawn.
        self.has_drawn_uniformly = False
        self._last_drawn: Callable[[], Tensor | None] = lambda: None
        self.dtypes: set[torch.dtype] = set()
        self._may_use_cudnn = False
        self._jitter = 0.0

    @property
    def tolerance(self) -> Tolerance:
        """The tolerance for the least precise operator that has run so far."""
        narrowest = min((dtype.itemsize for dtype in self.dtypes), default=4)
        if narrowest != 4:
            return DOUBLE if narrowest > 4 else HALF
        uses_cudnn = self._may_use_cudnn and torch.backends.cudnn.enabled
        is_plain = self._device.type == "cpu" or (self._device.type == "cuda" and not uses_cudnn)
        return SINGLE if is_plain else ROUGH_SINGLE

    @contextmanager
    def jittered(self, sign: int) -> Iterator[None]:
        """Disturb the inputs of each sum a little more than rounding does, to see what that can change."""
        self._jitter = sign * self.tolerance.jitter
        try:
            yield
        finally:
            self._jitter = 0.0

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        role = _role_of(op)
        if self._jitter and name_of(op) in _SUMMING:
            args = [self._disturbed(argument) for argument in args]
        result = self._draw(run, op, args, kwargs) if role == "draws" else run(op, args, kwargs)
        if role == "sorts" and args[0] is self._last_drawn():  # As in `rand(n).argsort()`.
            self.permuted.add(result[0].numel())
        self._may_use_cudnn |= role == "uses cuDNN"
        if role != "picks values" and isinstance(result, Tensor) and result.is_floating_point():
            self.dtypes.add(result.dtype)
        return result

    def _disturbed(self, value: Any) -> Any:
        """The noise depends on the shape alone, so that a block that is recomputed gets the same."""
        is_plain = type(value) in PLAIN_TENSORS and is_dense(value) and value.is_floating_point()
        if not is_plain or not value.ndim or value.element_size() < 2:
            return value
        pattern = torch.arange(value.shape[-1], device=value.device).mul(2.4).cos().to(value.dtype)
        is_whole = value == value.round()  # A count, which is a sum of whole numbers, is not rounded.
        return torch.where(is_whole, value, torch.addcmul(value, value, pattern, value=self._jitter))

    def _draw(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given, name = arguments_of(op, args, kwargs), name_of(op).removesuffix("_like")
        self._may_use_cudnn |= name.startswith("cudnn_rnn")
        if name == "cudnn_init_dropout_state":  # It rejects a dropout of 0, and the layer will not use it.
            return run(op, args, kwargs)
        if fused := _dropout_arguments(op):
            positional = [0.0 if key in fused else value for key, value in zip(given, args, strict=False)]
            return run(op, positional, kwargs | dict.fromkeys(fused.intersection(kwargs), 0.0))
        if name == "native_dropout" and given["train"] is not False and given["p"] < 1:
            return args[0] / (1 - given["p"]), torch.ones_like(args[0], dtype=torch.bool)
        result = run(op, args, kwargs)
        constant = self._constant(name, given, result)
        if constant is None:
            self.still_random |= torch.Tag.nondeterministic_seeded in op.tags
            return result
        return result.copy_(constant) if isinstance(constant, Tensor) else result.fill_(constant)

    def _constant(self, name: str, given: dict[str, Any], result: Any) -> Tensor | float | None:
        if name in ("rand", "uniform"):
            self.has_drawn_uniformly, self._last_drawn = True, weakref.ref(result)
            low, high = given.get("from", 0.0), given.get("to", 1.0)
            return float(low + (high - low) * self._quantile)
        if name in ("randint", "random"):
            low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to")) or 2
            return int(low + (high - low) * self._quantile)
        if name in ("randn", "normal"):
            normal: Tensor | float = given.get("mean", 0.0) + 0.5 * given.get("std", 1.0)
            return normal
        if name == "bernoulli":
            chance: Tensor | float = given.get("p", 0.5 if result is given["self"] else given["self"])
            return chance > 0
        if name == "randperm":
            self.permuted.add(len(result))
            return torch.arange(len(result), device=result.device)
        if name == "multinomial":
            likeliest: Tensor = given["self"].argmax(-1, keepdim=True)
            return likeliest
        return 0.5 if name in ("exponential", "standard_gamma", "sample_dirichlet") else None


@functools.cache
def _role_of(op: Any) -> str:
    name = name_of(op)
    if torch.Tag.nondeterministic_seeded in op.tags or _dropout_arguments(op):
        return "draws"
    # A view or a lookup rounds nothing, whatever its dtype.
    is_view = any(one.alias_info and not one.alias_info.is_write for one in op._schema.returns)
    if is_view or name in ("embedding", "index", "index_select"):
        return "picks values"
    return "sorts" if name in ("sort", "argsort") else "uses cuDNN" if name.startswith("convolution") else ""


@functools.cache
def _dropout_arguments(op: Any) -> set[str]:
    """Fused attention and recurrent kernels take their dropout as an argument, in the backward pass too."""
    return {"dropout_p", "dropout"}.intersection(argument.name for argument in op._schema.arguments)
