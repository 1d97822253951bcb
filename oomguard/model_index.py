"""The modules, parameters and optimizers of a model, in lists that every step can afford to read."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import chain
from operator import attrgetter, is_not, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from oomguard.objects import are_same, contents_of, is_metric
from oomguard.tensors import lazy_tensors_of, parameters_of

CPU = torch.device("cpu")
# The kind of accelerator that this build of torch is for, if any.
built_for = cache(torch.accelerator.current_accelerator)


def accelerator_of(tensors: Iterable[Tensor]) -> torch.device:
    """The device of the first tensor that is not on the host. The CPU if there is none."""
    if built_for() is None:  # Saves the search on a machine without one.
        return CPU
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), CPU)


def accelerators_of(tensors: Callable[[], Iterable[Tensor]]) -> list[torch.device]:
    """Each accelerator that holds one of these tensors. On a CPU-only build, `tensors` is not called."""
    kind = built_for()
    if kind is None:
        return []
    indices = set(map(Tensor.get_device, tensors())) - {-1}
    return [torch.device(kind.type, index) for index in sorted(indices)]


def gpus_in_use() -> list[torch.device]:
    """The CUDA devices on which this process has done anything."""
    if not torch.cuda.is_initialized():
        return []
    bindings: Any = torch._C
    indices = filter(bindings._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    return [torch.device("cuda", index) for index in indices]


def execution_device(modules: Iterable[nn.Module]) -> torch.device | None:
    """Where Accelerate's offloading or FSDP2 moves these modules' parameters for a forward pass."""
    declared = (device for module in modules for device in declared_devices(module) if device is not None)
    found = next(declared, None)
    return None if found is None else indexed(torch.device(found))


def indexed(device: torch.device) -> torch.device:
    """Turn `cuda` into the current device, such as `cuda:0`, which is the form that a tensor reports."""
    if device.index is None and device.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return device


def declared_devices(module: Any) -> list[Any]:
    """The devices named by the module's Accelerate hooks or FSDP2 state. Empty if it has neither."""
    if (hook := vars(module).get("_hf_hook")) is not None:
        return [getattr(one, "execution_device", None) for one in getattr(hook, "hooks", [hook])]
    return [module._get_fsdp_state()._device] if hasattr(type(module), "_get_fsdp_state") else []


_values, _is_set = methodcaller("values"), partial(is_not, None)
hook_tables_of = attrgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class ModelIndex:
    """Lists of a model's modules and their contents, made again only when a layer is added or removed.

    Walking `model.modules()` for each batch would cost several percent. The "custom" modules are the model
    and those submodules whose code is not torch's. `member_tables` has the `_parameters` and `_modules`
    of each of those in turn.
    """

    _trained: tuple[list[Tensor], list[Tensor]] | None
    _hook_tables: tuple[int, list[dict[int, Any]]] | None

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer] = ()) -> None:
        self.model = model
        self.optimizers = list(optimizers)
        self._list_modules()

    @property
    def optimizers(self) -> list[Any]:
        """The optimizers, in the order first seen. They are held weakly, since a loop may replace them."""
        return list(filter(_is_set, map(weakref.ref.__call__, self._optimizers)))

    @optimizers.setter
    def optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = list(map(weakref.ref, optimizers))

    def refresh(self) -> bool:
        """Call before each batch. Returns whether layers have been added or removed."""
        now, before = contents_of(*self._submodule_tables), self._children
        # A torchmetrics object's `==` builds another metric, and so is always true.
        if has_changed := now != before or (bool(self.metrics) and any(map(is_not, now, before))):
            self._list_modules()
        return has_changed

    def parameters(self) -> list[Tensor]:
        """The model's parameters, and whatever else the optimizers train, each once."""
        own = chain.from_iterable(map(_values, filter(None, self.parameter_tables)))
        found: list[Any] = [*own, *parameters_of(*self.optimizers)]
        unique = dict(zip(map(id, found), found, strict=True))
        unique.pop(id(None), None)
        return list(unique.values())

    def held_parameters(self) -> list[Any]:
        """What the layers hold as parameters, with repeats and Nones. It is quick to list and to compare."""
        return contents_of(*self.parameter_tables)

    def trained_parameters(self) -> list[Tensor]:
        """Like `parameters`, but listed again only when the modules or the optimizers' parameters change."""
        listed, known = parameters_of(*self.optimizers), self._trained
        if known is None or not listed or not are_same(listed, known[0]):
            known = self._trained = listed, self.parameters()
        return known[1]

    def have_optimizers_changed(self) -> bool:
        """Whether they train other parameters than at the last call of `trained_parameters`."""
        return self._trained is not None and not are_same(parameters_of(*self.optimizers), self._trained[0])

    def hook_tables(self) -> list[dict[int, Any]]:
        """The tables that hold, or have held, a module's hooks. torch numbers all hooks in order."""
        if self._hook_tables is None or self._hook_tables[0] != RemovableHandle.next_id:
            tables = chain.from_iterable(map(hook_tables_of, self.modules))
            self._hook_tables = RemovableHandle.next_id, list(filter(None, tables))
        return self._hook_tables[1]

    def training_batch_norms(self) -> list[nn.Module]:
        """The layers that would normalise a sample by the other samples of its batch."""
        return [norm for norm in self._batch_norms if norm.training or norm._buffers["running_mean"] is None]

    def data_parallel_wrappers(self) -> list[nn.DataParallel[nn.Module]]:
        return [module for module in self.modules if isinstance(module, nn.DataParallel)]

    def devices(self) -> list[torch.device]:
        """The devices on which the model computes, its first layer's first. Empty if it has no tensor."""
        if (first := self._first_device()) is None:
            return []
        if built_for() is None or (first.type == "cuda" and len(gpus_in_use()) == 1):
            return [first]  # No other tensor need be read.
        return [first, *(one for one in accelerators_of(self.trained_parameters) if one != first)]

    def device(self) -> torch.device:
        """Where the model's first layer computes."""
        return self._first_device() or CPU

    def _first_device(self) -> torch.device | None:
        tables = filter(None, chain(self.parameter_tables, self.buffer_tables))
        tensor = next(filter(_is_set, chain.from_iterable(map(_values, tables))), None)
        if tensor is None:
            return None
        if tensor.is_meta:  # Offloaded parameters are there, or on the CPU.
            found = execution_device(self.modules)
            return None if found is None or found.type == "meta" else found
        found = execution_device(self._offloading) if self._offloading and tensor.is_cpu else None
        return found or tensor.device

    def path_of(self, module: nn.Module) -> str:
        return str(self._paths.get(id(module), ""))

    def name_of(self, thing: object) -> str:
        """The name of a module, parameter or buffer. Use it only for messages, since it walks the model."""
        named = chain(self.model.named_modules(), self.model.named_parameters(), self.model.named_buffers())
        name = next((name for name, candidate in named if candidate is thing), None)
        if name is None and isinstance(thing, Tensor):
            return f"a tensor of shape {tuple(thing.shape)}"
        return f"`{name or type(thing).__name__}`"

    def _list_modules(self) -> None:
        named = list(self.model.named_modules())
        self.modules = modules = [module for _, module in named]
        # By id, because the hash of a torchmetrics object changes with its state.
        self._paths = {id(module): name for name, module in named}
        self.attribute_tables = [vars(module) for module in modules]
        # A scripted or compiled module keeps its `training` flag elsewhere than in its attributes.
        self.wrappers = [module for module in modules if "training" not in vars(module)]
        self.buffer_tables = [module._buffers for module in modules]
        self.custom_modules = [self.model, *filter(_is_custom, modules[1:])]
        self.member_tables = [t for m in self.custom_modules for t in (m._parameters, m._modules)]
        self.custom_classes = list(dict.fromkeys(map(type, self.custom_modules)))
        self.lazy = list(filter(lazy_tensors_of, modules))
        self.metrics = list(filter(is_metric, modules))
        embeddings = (module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag))
        self.rescaling_embeddings = [embedding for embedding in embeddings if embedding.max_norm is not None]
        self._trained = self._hook_tables = None
        # The hooks of an unpickled model were numbered by another process, and may look new.
        self.earlier_hooks = set(chain.from_iterable(self.hook_tables()))
        self.parameter_tables = [module._parameters for module in modules]
        self._submodule_tables = [module._modules for module in modules]
        self._children = contents_of(*self._submodule_tables)
        self.layers = Layers(modules)
        self._batch_norms = [module for module in modules if isinstance(module, _BatchNorm)]
        self.configured = [module for module in modules if "config" in vars(module)]
        self._offloading = list(filter(declared_devices, modules))


class Layers:
    """Which layer each module holds under each name, at one moment."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._parents = [one for one in modules if isinstance(one._modules, dict) and one._modules]
        self._tables = [one._modules for one in self._parents]
        self._copies = list(map(dict, self._tables))
        self._held = contents_of(*self._tables)

    def replaced(self) -> list[tuple[nn.Module, dict[str, Any]]]:
        """Each module that has the same names and another layer under one, with its earlier table."""
        if are_same(contents_of(*self._tables), self._held):
            return []
        return [
            (parent, then)
            for parent, now, then in zip(self._parents, self._tables, self._copies, strict=True)
            if now.keys() == then.keys() and any(map(_is_other_layer, then.values(), map(now.get, then)))
        ]


def _is_other_layer(old: nn.Module | None, new: nn.Module | None) -> bool:
    """Layers without parameters do not count, since a forward pass may make its pooling or its loss anew."""
    return old is not new and any(
        next(one.parameters(), None) is not None for one in (old, new) if one is not None
    )


def _is_custom(module: nn.Module) -> bool:
    kinds = (kind for kind in type(module).__mro__ if issubclass(kind, nn.Module))
    return not is_metric(module) and not all(kind.__module__.startswith("torch.") for kind in kinds)


_MOST_HEADS = 3  # For one vocabulary, with LoRA's. More layers of that width are a coincidence.
_MANY_CLASSES = 2048  # A last layer this wide is a head even if no embedding has its size.


def language_model_heads(modules: Iterable[nn.Module]) -> list[nn.Linear]:
    """Find the layers that map a hidden state to a vocabulary, or to as many classes."""
    modules, heads = list(modules), []
    linears = [one for one in modules if isinstance(one, nn.Linear)]
    sizes = {one.num_embeddings for one in modules if isinstance(one, nn.Embedding) and not one.sparse}
    if linears and linears[-1].out_features >= max(_MANY_CLASSES, 4 * linears[-1].in_features):
        sizes.add(linears[-1].out_features)
    for size in sizes:
        matching = [one for one in linears if one.in_features < one.out_features == size]
        heads += matching if len(matching) <= _MOST_HEADS else matching[-1:]
    return heads
