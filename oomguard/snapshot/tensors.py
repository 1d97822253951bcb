"""Save the values of the tensors that a step may write to in place, and notice such writes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from operator import attrgetter, ne
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from oomguard.errors import CannotRecover
from oomguard.operators import unobserved
from oomguard.paging.host_tensors import QueuedCopy, has_same_values, host_copy, host_zeros
from oomguard.readback import HostCopy, LaterAnswer
from oomguard.snapshot.containers import Place, StandIn
from oomguard.tensors import Placeholder, as_bits, every_nth, is_freed, sampled
from oomguard.writes import checksum, version, versions_of

# Tensors up to this size are copied before every batch. Most larger ones never change (masks, position
# tables, quantised weights), and are copied only once they have been seen to.
SMALL_BYTES = 64 * 1024
_SAMPLED_VALUES = 256
_shape, _grad_fn = attrgetter("shape"), attrgetter("grad_fn")
_kind_of = attrgetter("device", "dtype")


class Written(NamedTuple):
    """A tensor that the step has written to, and its earlier values. They are None if there is no copy."""

    tensor: Tensor
    place: Place
    before: Tensor | None
    had_graph: bool = False

    def undo(self) -> None:
        assert self.before is not None
        overwrite(self.tensor, self.before)
        if self.tensor.grad_fn is not None and not self.had_graph and self.tensor._base is None:
            self.tensor.detach_()  # After `total += loss`, it holds the failed attempt's activations.


class SmallTensors:
    """A copy of many small tensors of one device and dtype, made by one kernel unless it is `on_host`."""

    def __init__(self, tensors: Sequence[Tensor], places: Sequence[Place], on_host: bool) -> None:
        self.tensors, self.places, self._on_host = tensors, places, on_host
        self._shapes, self._graphs = list(map(_shape, tensors)), list(map(_grad_fn, tensors))
        self._copy = self._read(self._shapes)

    def save_again(self) -> None:
        """Into the same copy, since a failed allocation would leave the old values to be restored."""
        with _unobserved(), torch.inference_mode(self._copy.is_inference()):
            torch._foreach_copy_(_unflatten_dense_tensors(self._copy, self.tensors), list(self.tensors))

    def move_to_host(self) -> None:
        self._copy, self._on_host = host_copy(self._copy), True

    def written(self) -> list[Written]:
        """This waits for the device once."""
        shapes = list(map(_shape, self.tensors))
        with _unobserved():
            copies = QueuedCopy(self._read(shapes)), QueuedCopy(self._copy)
        now, before = (one.read() for one in copies)
        if shapes == self._shapes and has_same_values(now, before):
            return []
        olds = map(Tensor.view, before.split([shape.numel() for shape in self._shapes]), self._shapes)
        news = map(Tensor.view, now.split([shape.numel() for shape in shapes]), shapes)
        return [
            Written(tensor, place, old, graph is not None)
            for tensor, place, old, new, graph in zip(
                self.tensors, self.places, olds, news, self._graphs, strict=True
            )
            if not has_same_values(old, new)
        ]

    def _read(self, shapes: Sequence[torch.Size]) -> Tensor:
        if self._on_host:
            with _unobserved():
                return _flat_on_host(self.tensors)
        with unobserved():
            if (dimensions := set(map(len, shapes))) in ({0}, {1}):
                # These are several times as fast, for BatchNorm's buffers.
                return (torch.cat if 1 in dimensions else torch.stack)(list(self.tensors)).detach()
            flat: Tensor = _flatten_dense_tensors(self.tensors).detach()
            return flat.clone() if len(self.tensors) == 1 else flat  # One tensor alone is only viewed.


class LargeTensor:
    """Notices a write to one large tensor, which it does not keep alive. A copy of it is kept on the host."""

    _checksum: Tensor | None

    def __init__(self, tensor: Tensor, place: Place, copies: bool, keeps_alive: bool = False) -> None:
        self.place, self.has_copy, self.is_on_host = place, copies, tensor.is_cpu
        self._is_attribute = not keeps_alive and place.holder is not None and place.holder.view is not None
        self._tensor: Callable[[], Tensor | None] = (lambda: tensor) if keeps_alive else weakref.ref(tensor)
        self.save()

    def save(self) -> None:
        if (tensor := self._tensor()) is None:
            return
        self._version, self._had_graph = version(tensor), tensor.grad_fn is not None
        self._checksum, self.has_copy = None, self.has_copy and not is_freed(tensor)
        # A write through `.data` or in inference mode moves no version, and shows only in the values.
        if self.has_copy:
            with _unobserved():
                self._values = QueuedCopy(tensor)
        else:
            self._sample = _sample_of(tensor)

    def is_replaced(self) -> bool:
        """Whether the attribute or the variable that held it now holds something else."""
        if not self._is_attribute or self.place.holder is None:
            return False
        tensor, held = self._tensor(), self.place.holder.container().get(self.place.key)
        return tensor is None or all(one is not tensor for one in (held if type(held) is tuple else [held]))

    def stand_in(self) -> WeakTensor:
        tensor = self._tensor()
        assert tensor is not None
        return WeakTensor(tensor, self.place, self._values if self.has_copy else None)

    def watch_closely(self) -> None:
        """From now on, notice a write to any element, at the cost of reading them all."""
        tensor = self._tensor()
        if not self.has_copy and self._checksum is None and tensor is not None and not is_freed(tensor):
            self._checksum = checksum(tensor)

    def checksum_has_changed(self) -> LaterAnswer | None:
        """None unless it is watched closely."""
        if self._checksum is None or (tensor := self._tensor()) is None or is_freed(tensor):
            return None
        return LaterAnswer(self._checksum != checksum(tensor))

    def has_new_version(self) -> bool:
        return (tensor := self._tensor()) is not None and version(tensor) != self._version

    def written(self) -> list[Written]:
        """This waits for the device."""
        if (tensor := self._tensor()) is None or is_freed(tensor):
            return []
        if self.has_copy:
            before = self._values.read()
            return (
                []
                if has_same_values(tensor, before)
                else [Written(tensor, self.place, before, self._had_graph)]
            )
        is_same = not self.has_new_version() and _sample_of(tensor).values() == self._sample.values()
        is_same = is_same and (self._checksum is None or bool(self._checksum == checksum(tensor)))
        return [] if is_same else [Written(tensor, self.place, None)]


class QuietTensors:
    """Does for many large tensors of one device and dtype what a `LargeTensor` with no copy does for one.

    A quantized model has hundreds that never change, and one kernel samples them all.
    """

    def __init__(self, tensors: Sequence[Tensor], places: Sequence[Place]) -> None:
        self.tensors, self.places, self._kind = tensors, places, _kind_of(tensors[0])
        self.save_again()

    def save_again(self) -> None:
        self._versions = versions_of(self.tensors)
        self._samples = SmallTensors(self._views(), self.places, on_host=False)

    def written(self, compares_values: bool = True) -> list[Written]:
        """Comparing the values waits for the device once."""
        places = list(compress(self.places, map(ne, versions_of(self.tensors), self._versions)))
        if compares_values:
            self._samples.tensors = self._views()  # The step may have assigned to `.data`.
            places += [one.place for one in self._samples.written()]
        found = zip(self.tensors, self.places, strict=True) if (ids := set(map(id, places))) else ()
        return [Written(tensor, place, None) for tensor, place in found if id(place) in ids]

    def _views(self) -> list[Tensor]:
        with _unobserved():
            return list(map(self._view_of, self.tensors))

    def _view_of(self, tensor: Tensor) -> Tensor:
        """It is empty if the tensor's memory was freed, or replaced by some of another kind."""
        try:
            if _kind_of(tensor) == self._kind:
                return every_nth(tensor, _SAMPLED_VALUES)
        except RuntimeError:
            pass
        return torch.empty(0, device=self._kind[0], dtype=self._kind[1])


class WeakTensor(StandIn):
    """Stands in for a large tensor such as an attention map, to let it be freed once it is replaced."""

    def __init__(self, tensor: Tensor, place: Place, values: QueuedCopy | None) -> None:
        self._tensor, self._form = weakref.ref(tensor), (tensor.shape, tensor.dtype, tensor.device)
        self._place, self._values = place, values
        self._substitute: Tensor | None = None  # Held, so that every call resolves to the same one.

    def resolve(self) -> Tensor:
        if (tensor := self._tensor()) is not None:
            return tensor
        if self._values is not None:
            tensor = self._values.read().to(self._form[2], copy=True)
        else:
            tensor = self._substitute = LostTensor.shaped(*self._form)
            tensor.attribute = self._place.name
        self._tensor = weakref.ref(tensor)
        return tensor


class LostTensor(Placeholder):
    """Takes the place of a tensor that a failed attempt has replaced. A retry may only replace it again."""

    attribute: str

    def on_use(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> NoReturn:
        raise CannotRecover(
            f"The failed attempt replaced the tensor in `{self.attribute}`, which was too large to back up, "
            "and the step reads it. Keep such a state in a buffer, or on the model itself."
        )


def overwrite(tensor: Tensor, values: Tensor) -> None:
    with _unobserved(), torch.inference_mode(tensor.is_inference()):
        if tensor.shape != values.shape:  # As an observer for quantisation does on its first batch.
            tensor.resize_(values.shape)
        tensor.data.copy_(values)  # Not a change that autograd should count.


def _sample_of(tensor: Tensor) -> HostCopy:
    """A few of its values, as integers, among which NaN equals NaN."""
    with unobserved():
        return HostCopy(
            as_bits(sampled(tensor.new_empty(0) if is_freed(tensor) else tensor, _SAMPLED_VALUES))
        )


def _flat_on_host(tensors: Sequence[Tensor]) -> Tensor:
    sizes = [tensor.numel() for tensor in tensors]
    flat = host_zeros([sum(sizes)], tensors[0].dtype)
    for part, tensor in zip(flat.split(sizes), tensors, strict=True):
        part.view(tensor.shape).copy_(tensor)
    return flat


@contextmanager
def _unobserved() -> Iterator[None]:
    """Neither autograd nor the check's dispatch mode should see the guard's own copies."""
    with torch.no_grad(), unobserved():
        yield
