"""Moves storages to the host and back in the middle of an action, without replacing their tensors.

An offloaded storage is resized to nothing, as FSDP does with unsharded parameters. Its tensors and their
views stay the same objects, and work again once it is back.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer
from torch.utils._mode_utils import no_dispatch

from oomguard.introspection.tensors import parameters_of
from oomguard.log import logger
from oomguard.memory.device import release
from oomguard.memory.host.budget import HostBudget
from oomguard.memory.host_tensors import read_bytes, write_bytes
from oomguard.memory.packing import Place, in_packing_order
from oomguard.memory.recognise import is_oom
from oomguard.optimizer import state_tensors
from oomguard.optimizer.operators import Call, storages_in, tensors_in

# Their optimizers launch kernels of their own, and some compute with torch's operators too.
_PACKAGES_WITH_KERNELS = ("apex", "deepspeed", "transformer_engine")
_CREATES = re.compile(r"aten::(.*_like|new_.*|zero_|fill_)(\..*)?$")


class OffloadPolicy:
    """Decides whether an optimizer's tensors may be offloaded in the middle of its step.

    torch's operators get them back first, but a kernel that an extension launches would find them gone.
    So an optimizer from outside torch must first be seen to compute with torch's operators.
    """

    def __init__(self, optimizer: Optimizer | None = None) -> None:
        bases = () if optimizer is None else type(optimizer).__mro__
        packages = {base.__module__.partition(".")[0] for base in bases}
        self.allowed = packages <= {"torch", "builtins"}
        has_kernels = not packages.isdisjoint(_PACKAGES_WITH_KERNELS)
        self.undecided = not (self.allowed or has_kernels)
        if has_kernels:
            logger.warning(
                f"oomguard: {type(optimizer).__name__} has kernels of its own, so the guard cannot make room "
                "for its step by moving tensors to CPU memory. If that step does not fit, the run stops."
            )

    def observe(self, call: Call) -> None:
        """Allow offloading once a call does arithmetic on more than a counter, not only creates or views."""
        computes = (call.traits.allocates or call.traits.written) and not _CREATES.match(call.operator.name())
        if computes and any(tensor.numel() > 1 for tensor in tensors_in(call.args)):
            self.trust()

    def trust(self) -> None:
        """Allow offloading, unless the optimizer is known to have kernels of its own."""
        self.allowed, self.undecided = self.allowed or self.undecided, False


class _Home(NamedTuple):
    """The buffer of a state tensor that lives on the host, and the `id` of its parameter."""

    content: Tensor
    parameter: int


class HostOffload:
    """Offloads the storages that one action uses, and brings them back. It keeps none of them alive.

    State that lives on the host counts as offloaded from the start, and visits the device one parameter at
    a time.
    """

    def __init__(self, optimizers: Sequence[Optimizer], budget: HostBudget) -> None:
        self._budget = budget
        self._homes: WeakKeyDictionary[UntypedStorage, _Home] = WeakKeyDictionary()
        self._visiting: WeakSet[UntypedStorage] = WeakSet()
        self.on_host: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()  # With their content.
        self._pinned: WeakSet[UntypedStorage] = WeakSet()
        self._first_places: WeakKeyDictionary[UntypedStorage, Place] = WeakKeyDictionary()
        self._optimizers = optimizers
        # These two are by `id`. Every operator adds to them, and weak containers are several times slower.
        self._results: dict[int, ref[Tensor]] = {}
        self._new: dict[int, ref[UntypedStorage]] = {}

    def borrow_state(self) -> bool:
        """Let the action use the state that lives on the host. False if there is none."""
        for optimizer in filter(state_tensors.has_state_on_host, self._optimizers):
            state_tensors.adopt_replacements(optimizer)
            for parameter, tensor in state_tensors.state_tensors(optimizer):
                if state_tensors.is_on_host(tensor):
                    content = self.on_host[tensor.untyped_storage()] = state_tensors.take_content(tensor)
                    self._homes[tensor.untyped_storage()] = _Home(content, id(parameter))
        return bool(self._homes)

    def hand_back_state(self, all_of: Sequence[Optimizer] = ()) -> bool:
        """Leave the borrowed state on the host again, and all of these optimizers'. False if none is left."""
        has_left = False
        for optimizer in self._optimizers if self._homes or all_of else ():
            for _, tensor in state_tensors.state_tensors(optimizer):
                storage = tensor.untyped_storage()
                leaves = (storage in self._homes or optimizer in all_of) and state_tensors.can_leave(tensor)
                if leaves and (storage in self.on_host or self._move(storage)):
                    state_tensors.leave_on_host(optimizer, tensor, self.on_host.pop(storage))
                    self._first_places.pop(storage, None)
                    has_left = True
        self._homes.clear()
        self._visiting.clear()
        return has_left

    def note_results(self, returned: object, operands: Iterable[object], allocated: bool) -> None:
        """Record what an operator that writes to no argument has returned."""
        for result in (returned,) if type(returned) is Tensor else tensors_in([returned]):
            self._results[id(result)] = ref(result)
            if result.layout is not torch.strided:  # It may use its operands' storages.
                self.pin([result._indices(), result._values()] if result.is_sparse else operands)
            elif allocated:
                storage = result.untyped_storage()
                self._new[id(storage)] = ref(storage)

    def is_new(self, storage: UntypedStorage) -> bool:
        return id(storage) in self._new and self._new[id(storage)]() is storage

    def new_storages(self) -> list[UntypedStorage]:
        """The storages that the action has allocated and still holds: temporaries, and new state."""
        return [storage for one in self._new.values() if (storage := one()) is not None]

    def pin(self, values: Iterable[object]) -> None:
        """Never move these tensors: something may use them without telling the dispatcher."""
        self._pinned.update(storages_in(values))

    def empty_cache(self) -> None:
        for device in {tensor.device for tensor in self._known_tensors()}:
            release(device)

    def move_to_host(self, count: int, keep: Sequence[UntypedStorage]) -> bool:
        """Move up to `count` storages, the largest first. False if none could be moved."""
        movable = self._movable([*self.new_storages(), *_owned(self._state())], keep)
        movable = movable or self._movable(_owned(self._gradients_and_parameters()), keep)
        movable.sort(key=lambda storage: (storage.device.type == "cpu", -storage.nbytes()))
        return sum(map(self._move, movable[:count])) > 0

    def bring_back_for_call(self, storages: Sequence[UntypedStorage]) -> None:
        """Like `bring_back`. Before one parameter's state arrives from its home, that of others leaves."""
        if needed := {storage for storage in storages if storage in self._homes}:
            parameters = {self._homes[storage].parameter for storage in needed}
            others = [
                storage for storage in self._visiting if self._homes[storage].parameter not in parameters
            ]
            for storage in self._movable(others, keep=()):
                self._move(storage)
            self._visiting = WeakSet(needed.union(self._visiting).difference(others))
        self.bring_back(storages)

    def bring_back(self, storages: Iterable[UntypedStorage]) -> None:
        """Return these storages to their devices. If that runs out of memory, nothing is lost."""
        for storage in storages:
            if storage in self.on_host:
                storage.resize_(self.on_host[storage].nbytes)
                write_bytes(storage, self.on_host[storage])
                del self.on_host[storage]

    def bring_all_back(self) -> None:
        """Return the largest storages first, while the free memory is least fragmented."""
        self.bring_back(sorted(self.on_host, key=lambda storage: -self.on_host[storage].nbytes))

    def repack(self) -> None:
        """Undo fragmentation: offload what has moved or is new, and return it to its original place."""
        for storage in self._movable([*self._first_places, *self.new_storages()], keep=()):
            self._move(storage)
        for device in {storage.device for storage in self.on_host}:
            moved = (one for one in self._first_places if one in self.on_host and one.device == device)
            self.bring_back(in_packing_order(device, {one: self._first_places[one] for one in moved}))
        self.bring_all_back()

    def bring_back_what_fits(self) -> None:
        """Clean up after a failure. The storages that are older than the action come first."""
        self.hand_back_state()
        if not self.on_host:
            return
        for storage in self._movable(self.new_storages(), keep=()):
            self._move(storage)
        for storage in sorted(self.on_host, key=self.is_new):
            try:
                self.bring_back([storage])
            except RuntimeError as error:
                if not is_oom(error):
                    raise
        self._leave_on_host()

    def _leave_on_host(self) -> None:
        """Point tensors whose storage cannot return at its copy: reading an empty storage would crash."""
        for tensor in self._known_tensors():
            if tensor.layout is torch.strided and tensor.untyped_storage() in self.on_host:
                content = self.on_host[tensor.untyped_storage()].untyped_storage()
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(content, *layout)

    def _movable(self, storages: list[UntypedStorage], keep: Iterable[object]) -> list[UntypedStorage]:
        staying = {*keep, *self._pinned, *self.on_host}
        return [one for one in dict.fromkeys(storages) if one not in staying and _can_move(one)]

    def _move(self, storage: UntypedStorage) -> bool:
        """False if the host has no room for it."""
        home = self._homes.get(storage)
        is_reused = home is not None and home.content.nbytes == storage.nbytes()
        if not is_reused and not self._budget.take(storage.nbytes()):
            return False
        if storage.device.type != "cpu":
            torch.accelerator.synchronize(storage.device)  # Another stream may still be writing to it.
        self._first_places.setdefault(storage, Place(storage.data_ptr(), storage.nbytes()))
        if home is not None and is_reused:
            with no_dispatch():
                home.content.untyped_storage().copy_(storage)
        self.on_host[storage] = home.content if home is not None and is_reused else read_bytes(storage)
        storage.resize_(0)
        return True

    def _known_tensors(self) -> list[Tensor]:
        results = tensors_in(result() for result in self._results.values())
        return [*results, *self._state(), *self._gradients_and_parameters()]

    def _state(self) -> list[Tensor]:
        return tensors_in(optimizer.state for optimizer in self._optimizers)

    def _gradients_and_parameters(self) -> list[Tensor]:
        return tensors_in((parameter.grad, parameter) for parameter in parameters_of(*self._optimizers))


def _owned(tensors: list[Tensor]) -> list[UntypedStorage]:
    """The storages that these tensors fill alone, which leaves out DDP's buckets or other flat buffers."""
    whole = (tensor for tensor in tensors if tensor.layout is torch.strided and tensor._base is None)
    return [one.untyped_storage() for one in whole if one.nbytes == one.untyped_storage().nbytes()]


def _can_move(storage: UntypedStorage) -> bool:
    """Whether it can be resized to nothing. MPS says that its storages can, and then raises an error."""
    return storage.nbytes() > 0 and storage.resizable() and storage.device.type not in ("meta", "mps")
