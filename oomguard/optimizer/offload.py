"""Move storages to the host and back, under the tensors that use them.

A storage that is aside has been resized to nothing, as FSDP does with unsharded weights. Its tensors
and their views stay the same objects, and work again once it is back.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer
from torch.utils._mode_utils import no_dispatch

from oomguard.introspection.parameters import parameters_of
from oomguard.memory.host_tensors import host_copy
from oomguard.memory.packing import Place, in_packing_order
from oomguard.memory.recognise import is_oom
from oomguard.optimizer.operators import Call, storages_in, tensors_in


def read_bytes(storage: UntypedStorage) -> Tensor:
    """A copy of the whole storage, on the host."""
    with no_dispatch():
        return host_copy(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))


def write_bytes(storage: UntypedStorage, content: Tensor) -> None:
    with no_dispatch():
        storage.copy_(content.untyped_storage())


class HostOffload:
    """Where one action's storages wait. It keeps none of them alive.

    Attributes:
        made: The storages that the action has allocated: temporaries, and new optimizer state.
        aside: The content of each storage that is now on the host.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.made: WeakSet[UntypedStorage] = WeakSet()
        self.aside: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
        self._pinned: WeakSet[UntypedStorage] = WeakSet()
        self._first_places: WeakKeyDictionary[UntypedStorage, Place] = WeakKeyDictionary()
        self._optimizers = optimizers
        self._results: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def note(self, call: Call, returned: object) -> None:
        """Record what an operator has made."""
        if call.traits.collective:
            self.pin([call.operands(), returned])  # It may go on in the background.
        if call.traits.written:
            return
        for result in tensors_in([returned]):
            self._results[id(result)] = result
            if result.layout is not torch.strided:  # It may use its operands' storages.
                self.pin([result._indices(), result._values()] if result.is_sparse else call.operands())
            elif call.traits.allocates:
                self.made.add(result.untyped_storage())

    def pin(self, values: Iterable[object]) -> None:
        """Never move these tensors: something may use them without telling the dispatcher."""
        self._pinned.update(storages_in(values))

    def devices(self) -> set[torch.device]:
        return {tensor.device for tensor in self._known_tensors()}

    def move_aside(self, count: int, keep: Sequence[UntypedStorage]) -> bool:
        """Move up to `count` storages, the largest first. False if there is none left to move."""
        movable = self._movable([*self.made, *_owned(self._state())], keep)
        movable = movable or self._movable(_owned(self._gradients_and_weights()), keep)
        movable.sort(key=lambda storage: (storage.device.type == "cpu", -storage.nbytes()))
        for storage in movable[:count]:
            self._move(storage)
        return bool(movable)

    def bring_back(self, storages: Iterable[UntypedStorage]) -> None:
        """May run out of memory, and then loses nothing."""
        for storage in storages:
            if storage in self.aside:
                storage.resize_(self.aside[storage].nbytes)
                write_bytes(storage, self.aside[storage])
                del self.aside[storage]

    def bring_all_back(self) -> None:
        """The largest first, while the free memory is least in pieces."""
        self.bring_back(sorted(self.aside, key=lambda storage: -self.aside[storage].nbytes))

    def repack(self) -> None:
        """Bring all back where the allocator has scattered them: into the room that they had at first."""
        for storage in self._movable([*self._first_places, *self.made], keep=()):
            self._move(storage)
        for device in {storage.device for storage in self.aside}:
            places = {one: self._first_places[one] for one in self.aside if one.device == device}
            self.bring_back(in_packing_order(device, places))

    def settle(self) -> None:
        """After a failure, return what fits: before all else, what was there when the action began."""
        if not self.aside:
            return
        for storage in self._movable(list(self.made), keep=()):
            self._move(storage)
        for storage in sorted(self.aside, key=lambda storage: storage in self.made):
            try:
                self.bring_back([storage])
            except RuntimeError as error:
                if not is_oom(error):
                    raise
        self._leave_on_host()

    def _leave_on_host(self) -> None:
        """Point tensors whose storage cannot return at its copy: reading an empty storage would crash."""
        for tensor in self._known_tensors():
            if tensor.layout is torch.strided and tensor.untyped_storage() in self.aside:
                content = self.aside[tensor.untyped_storage()].untyped_storage()
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(content, *layout)

    def _movable(
        self, storages: list[UntypedStorage], keep: Sequence[UntypedStorage]
    ) -> list[UntypedStorage]:
        staying = {*keep, *self._pinned, *self.aside}
        return [
            storage for storage in dict.fromkeys(storages) if storage not in staying and _can_move(storage)
        ]

    def _move(self, storage: UntypedStorage) -> None:
        if storage.device.type != "cpu":
            torch.accelerator.synchronize(storage.device)  # Another stream may still be writing to it.
        self._first_places.setdefault(storage, Place(storage.data_ptr(), storage.nbytes()))
        self.aside[storage] = read_bytes(storage)
        storage.resize_(0)

    def _known_tensors(self) -> list[Tensor]:
        return [*self._results.values(), *self._state(), *self._gradients_and_weights()]

    def _state(self) -> list[Tensor]:
        return tensors_in(optimizer.state for optimizer in self._optimizers)

    def _gradients_and_weights(self) -> list[Tensor]:
        return tensors_in((weight.grad, weight) for weight in parameters_of(*self._optimizers))


def _owned(tensors: list[Tensor]) -> list[UntypedStorage]:
    """The storages that these tensors fill alone, and so not DDP's buckets or other flat buffers."""
    return [
        tensor.untyped_storage()
        for tensor in tensors
        if tensor.layout is torch.strided
        and tensor._base is None
        and tensor.nbytes == tensor.untyped_storage().nbytes()
    ]


def _can_move(storage: UntypedStorage) -> bool:
    """MPS calls its storages resizable, and raises an error when one is resized."""
    return storage.nbytes() > 0 and storage.resizable() and storage.device.type not in ("meta", "mps")
