"""Save the values of the tensors that a step may write to in place, and notice such writes."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from operator import attrgetter, ne
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from oomguard.errors import CannotRecover
from oomguard.host_copies import LaterAnswer, QueuedCopy, has_same_values
from oomguard.operators import unobserved
from oomguard.snapshot.containers import Place, StandIn
from oomguard.snapshot.values import FlatCopy, Samples
from oomguard.tensors import Placeholder, is_freed
from oomguard.writes import checksum, version, versions_of

# Tensors up to this size are copied before every batch. Most larger ones never change (masks, position
# tables, quantised weights), and are copied only once they have been seen to.
SMALL_BYTES = 64 * 1024
_SAMPLED_VALUES = 256
_GONE = torch.empty(0, device="cpu")  # In the place of a tensor that has been deleted.
_grad_fn = attrgetter("grad_fn")

Reference = Callable[[], Tensor | None]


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
    """A copy of many small tensors of one device and dtype."""

    def __init__(self, tensors: Sequence[Tensor], places: Sequence[Place], on_host: bool) -> None:
        self._tensors, self._places = tensors, places
        self._graphs, self._copy = list(map(_grad_fn, tensors)), FlatCopy(tensors, on_host)

    def save_again(self) -> None:
        self._copy.copy_again(self._tensors)

    def move_to_host(self) -> None:
        self._copy.move_to_host()

    def written(self) -> list[Written]:
        """This waits for the device once."""
        return [
            Written(self._tensors[index], self._places[index], before, self._graphs[index] is not None)
            for index, before in self._copy.differences(self._tensors).items()
        ]


class LargeTensor:
    """One large tensor, which this does not keep alive. If it `copies`, its values are kept on the host."""

    def __init__(self, tensor: Tensor, place: Place, copies: bool, keeps_alive: bool = False) -> None:
        self.place, self.has_copy, self.is_on_host = place, copies and not is_freed(tensor), tensor.is_cpu
        self._is_attribute = not keeps_alive and place.holder is not None and place.holder.view is not None
        self.reference: Reference = (lambda: tensor) if keeps_alive else weakref.ref(tensor)
        self.save()

    def save(self) -> None:
        if self.has_copy and (tensor := self.reference()) is not None:
            self._version, self._had_graph = version(tensor), tensor.grad_fn is not None
            with _unobserved():
                self._values = QueuedCopy(tensor)

    def is_replaced(self) -> bool:
        """Whether the attribute or the variable that held it now holds something else."""
        if not self._is_attribute or self.place.holder is None:
            return False
        tensor, held = self.reference(), self.place.holder.container().get(self.place.key)
        return tensor is None or all(one is not tensor for one in (held if type(held) is tuple else [held]))

    def stand_in(self) -> WeakTensor:
        tensor = self.reference()
        assert tensor is not None
        return WeakTensor(tensor, self.place, self._values if self.has_copy else None)

    def written(self, waits: bool = True) -> list[Written]:
        """Compare it with its copy. Unless it `waits`, one on a GPU goes by its version alone."""
        if not self.has_copy or (tensor := self.reference()) is None or is_freed(tensor):
            return []
        if not (waits or self.is_on_host):
            return [] if version(tensor) == self._version else [Written(tensor, self.place, None)]
        before = self._values.read()
        is_same = has_same_values(tensor, before)
        return [] if is_same else [Written(tensor, self.place, before, self._had_graph)]


class WatchedTensors:
    """Notices a write to the large tensors of which there is no copy, and keeps none of them alive.

    A quantized model has hundreds that never change, and one kernel samples them all.
    """

    def __init__(self, references: Sequence[Reference], places: Sequence[Place], on_host: bool) -> None:
        self._references, self._places, self._on_host = references, places, on_host
        self.save_again()

    def save_again(self) -> None:
        tensors = self._tensors()
        self._versions, self._samples = versions_of(tensors), Samples(tensors, _SAMPLED_VALUES, self._on_host)
        self._checksums: dict[int, Tensor] = {}

    def move_to_host(self) -> None:
        self._samples.move_to_host()
        self._on_host = True

    def watch_closely(self) -> None:
        """From now on, notice a write to any element, at the cost of reading them all."""
        self._checksums = self._checksums or self._read_checksums(range(len(self._places)))

    def checksums_have_changed(self) -> dict[str, LaterAnswer]:
        """By name, for those on a GPU that are watched closely."""
        now = self._read_checksums(at for at, one in self._checksums.items() if not one.is_cpu).items()
        return {self._places[index].name: LaterAnswer(one != self._checksums[index]) for index, one in now}

    def written(self, waits: bool = True) -> list[Written]:
        """Unless it `waits`, those on a GPU go by their versions alone."""
        tensors = self._tensors()
        found = self._samples.changed(tensors, waits)
        found.update(compress(range(len(tensors)), map(ne, versions_of(tensors), self._versions)))
        if compared := [at for at, one in self._checksums.items() if waits or one.is_cpu]:
            found.update(
                at for at, one in self._read_checksums(compared).items() if one != self._checksums[at]
            )
        return [
            Written(tensors[at], self._places[at], None) for at in sorted(found) if _has_values(tensors[at])
        ]

    def _tensors(self) -> list[Tensor]:
        return [_GONE if (tensor := reference()) is None else tensor for reference in self._references]

    def _read_checksums(self, indices: Iterable[int]) -> dict[int, Tensor]:
        tensors = self._tensors()
        return {index: checksum(tensors[index]) for index in indices if _has_values(tensors[index])}


def _has_values(tensor: Tensor) -> bool:
    return tensor is not _GONE and not is_freed(tensor)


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


@contextmanager
def _unobserved() -> Iterator[None]:
    """Neither autograd nor the check's dispatch mode should see the guard's own copies."""
    with torch.no_grad(), unobserved():
        yield
