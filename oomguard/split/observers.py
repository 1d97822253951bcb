"""The conditions under which a check runs the step, most of them observers of its operators.

`CheckPrecision` and `Repeatable` make the step give the same numbers whichever way its batch is cut. The rest
make it safe to call on rows that it has never been given, and with little memory.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oomguard.diagnostics.host_limits import host_room
from oomguard.model_index import ModelIndex
from oomguard.operators import Run, Traits, tensors_in, traits_of, watching
from oomguard.patching import patched
from oomguard.split.differences import DOUBLE, HALF, ROUGH_SINGLE, SINGLE, Tolerance
from oomguard.split.stand_ins import FUSED_DROPOUT, StandIns
from oomguard.tensors import PLAIN_TENSORS, is_dense, is_in_backward

# Operators that add up many numbers, in an order that may depend on the number of rows.
_SUMMING = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "linear", "convolution", "sum", "mean"}
# Operators that take indices: by the start of their names, with several tensors of them, and with any sign.
_LOOKUPS = (
    "embedding",
    "nll_loss",
    "index_select",
    "index_add",
    "index_copy",
    "index_fill",
    "index_reduce",
    "gather",
    "scatter",
)
_BY_SEVERAL = ("index", "index_put", "index_put_impl", "unsafe_index", "unsafe_index_put")
_ANY_SIGN = frozenset((*_BY_SEVERAL, "take", "put", "index_fill"))
# An estimate of host memory misses what operators use inside, and what grows faster than the number of rows.
_SAFETY_FACTOR = 2
# The switches for precision belong to the process, so two threads must not change and restore them at once.
_LOCK = threading.RLock()


class CheckPrecision:
    """Runs the passes of one check without TF32, and without autocast until `allows_autocast` is set."""

    allows_autocast = step_wants_autocast = False

    def __init__(self, model_index: ModelIndex, device: torch.device) -> None:
        self._model_index, self._device = model_index, device

    @contextmanager
    def repeatable(self, stand_ins: StandIns) -> Iterator[Repeatable]:
        """Run the step uncompiled and with these random numbers. Half-precision models keep autocast.

        Uncompiled, FlexAttention holds all its scores at once.
        """
        mode, parameters = Repeatable(stand_ins, self._device), self._model_index.parameters()
        has_half = any(one.is_floating_point() and one.element_size() < 4 for one in parameters)
        with _LOCK, ExitStack() as undo:
            _turn_off_tf32(undo)
            _set(torch.backends.cudnn, "benchmark", False, undo)  # It would time each of the check's shapes.
            if not (self.allows_autocast or has_half):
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
                self.step_wants_autocast, enabled = True, False
            set_enabled(*device, enabled)

        was_enabled = torch.is_autocast_enabled(self._device.type)
        self.step_wants_autocast |= was_enabled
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
    """An observer that leaves random operators to the `stand_ins`, and notes the dtypes of the step."""

    def __init__(self, stand_ins: StandIns, device: torch.device) -> None:
        self.stand_ins, self._device = stand_ins, device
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
        traits = traits_of(op)
        role = _role_of(traits)
        if self._jitter and traits.name in _SUMMING:
            args = [self._disturbed(argument) for argument in args]
        if role == "draws":
            result = self.stand_ins.draw(run, traits, args, kwargs)
        else:
            result = run(op, args, kwargs)
            self.stand_ins.observe(traits, args, kwargs)
        self._may_use_cudnn |= traits.name.startswith(("convolution", "cudnn_rnn"))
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


@functools.cache
def _role_of(traits: Traits) -> str:
    name = traits.name
    if traits.is_random or not FUSED_DROPOUT.isdisjoint(traits.defaults):
        return "draws"
    if traits.returns_view or name in ("embedding", "index", "index_select"):
        return "picks values"  # That rounds nothing, whatever the dtype.
    return ""


def check_indices(run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Raise an `IndexError` as a CPU does. On a GPU, an index out of range would end the whole process.

    Some rows may be all that a step can index into, as with a graph's nodes and its edges.
    """
    traits = traits_of(op)
    name = traits.name
    if (name in _ANY_SIGN or name.startswith(_LOOKUPS)) and "backward" not in name:
        for indices, size in _indices_of(name, traits.named(args, kwargs)):
            if type(indices) in PLAIN_TENSORS and indices.numel() and not (indices.is_cpu or indices.is_meta):
                lowest, highest = torch.stack(torch.aminmax(indices)).tolist()
                if highest >= size or lowest < (-size if name in _ANY_SIGN else 0):
                    index = highest if highest >= size else lowest
                    raise IndexError(f"index {index} is out of bounds for a dimension of size {size}")
    return run(op, args, kwargs)


def _indices_of(name: str, given: dict[str, Any]) -> Iterator[tuple[Tensor, int]]:
    """Each tensor of indices, and the size of what it indexes."""
    if name in _BY_SEVERAL:
        dim = 0
        for indices in given["indices"]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask and not given["self"].is_cpu:
                yield indices.to(given["self"].device), given["self"].shape[dim]
            dim += indices.ndim if is_mask else 1
    elif name.startswith("nll_loss"):
        if not (targets := given["target"]).is_cpu:
            classes = given["self"].shape[min(1, given["self"].ndim - 1)]
            yield targets.masked_fill(targets == given["ignore_index"], 0), classes
    elif name.startswith("embedding"):
        yield given["indices"], len(given["weight" if "weight" in given else "self"])
    elif name in ("take", "put"):
        yield given["index"], given["self"].numel()
    elif isinstance(given.get("dim"), int) and given["self"].ndim:
        yield given["index"], given["self"].shape[given["dim"]]


class FirstRowsOnly(TorchFunctionMode):
    """Makes `x[:k]` take one row where k lies between the rows of this call and those of the whole batch.

    Such a slice would take all of these rows, and so hide that it leaves some of the batch's out. It cannot
    be an observer of operators, since indexing drops a slice that takes everything before they see it.
    """

    def __init__(self, rows: int, batch_rows: int) -> None:
        super().__init__()
        self._rows, self._batch_rows = rows, batch_rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and args[0].shape[:1] == (self._rows,):
            first, *others = args[1] if type(args[1]) is tuple and args[1] else [args[1]]
            is_head = isinstance(first, slice) and not first.start and type(first.stop) is int
            if is_head and self._rows < first.stop < self._batch_rows:
                return func(args[0], (slice(1), *others))
        return func(*args, **(kwargs or {}))


class ArgumentUse:
    """Notices a step that works on the loop's whole batch, and not on the micro-batch that it was given."""

    def __init__(self, given: Sequence[Tensor], whole: Sequence[Tensor]) -> None:
        self._given = set(map(id, tensors_in(given)))
        self._whole = set(map(id, tensors_in(whole))) - self._given
        self._uses_given = self._uses_whole = False

    @property
    def is_ignored(self) -> bool:
        return self._uses_whole and not self._uses_given

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._uses_given:
            used = set(map(id, tensors_in((args, kwargs))))
            self._uses_given = not used.isdisjoint(self._given)
            self._uses_whole |= not used.isdisjoint(self._whole)
        return run(op, args, kwargs)


class HostMeter:
    """Measures the CPU tensors that operators return, since a host that runs out kills the process."""

    def __init__(self) -> None:
        self.peak = self._total = self._alive = 0

    def has_room(self, limit: int | str | None, peaks: float, totals: float = 0) -> bool:
        """A pass without activations needs the peak of the bytes, and one with them at most the total."""
        needed = _SAFETY_FACTOR * (peaks * self.peak + totals * self._total)
        return not needed or needed <= host_room(limit if isinstance(limit, int) else None)

    def __call__(self, run: Run, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = run(op, args, kwargs)
        for tensor in tensors_in([result]) if traits_of(op).allocates else ():
            if type(tensor) in PLAIN_TENSORS and tensor.is_cpu and is_dense(tensor):
                storage = tensor.untyped_storage()
                self._total += (size := storage.nbytes())
                self._alive += size
                self.peak = max(self.peak, self._alive)
                weakref.finalize(storage, self._remove, size)
        return result

    def _remove(self, size: int) -> None:
        self._alive -= size


class NeedsActivations(Exception):
    """The step ran backward on dropped activations. Its own class keeps this apart from the step's errors."""


@contextmanager
def activations_dropped() -> Iterator[None]:
    """Let a forward pass build its graph, which shows the loss's denominators, but save no large tensor."""

    def pack(tensor: Tensor) -> Tensor | None:
        # Counts and targets stay, since the denominators are read from them.
        is_kept = tensor.numel() <= 1 or not (tensor.is_floating_point() and tensor.ndim > 1)
        return tensor.detach() if is_kept else None

    def unpack(kept: Tensor | None) -> Tensor:
        if kept is None and is_in_backward():
            raise NeedsActivations("the step computes gradients itself, which needs its activations")
        return torch.empty(0, device="cpu") if kept is None else kept

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
