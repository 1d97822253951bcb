"""What a model consists of, at a price that every step can pay."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer

from oomguard.introspection.devices import CPU, accelerators_of, execution_device, moves_its_weights
from oomguard.introspection.objects import PLAIN_TYPES, TORCHS_ATTRIBUTES, is_metric
from oomguard.introspection.parameters import parameters_of

_values = methodcaller("values")


class ModelIndex:
    """Walking `model.modules()` costs a step several percent, so it is done only after a change."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.model = model
        self.optimizers = list(optimizers)
        self._trained: tuple[list[int], list[Tensor]] | None = None
        self._stateful: tuple[int, list[tuple[nn.Module, str]]] | None = None
        self._survey()

    @property
    def optimizers(self) -> list[Optimizer]:
        """In the order in which they were met. They are held weakly, since a loop may replace its own."""
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    @optimizers.setter
    def optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = list(map(weakref.ref, optimizers))

    def refresh(self) -> bool:
        """Returns whether layers have come or gone."""
        has_changed = self._list_children() != self._children
        if has_changed:
            self._survey()
        return has_changed

    def parameters(self) -> list[Tensor]:
        """The model's parameters, and whatever else the optimizers train. Each once."""
        found: list[Any] = [
            *chain.from_iterable(map(_values, self._parameters)),
            *parameters_of(*self.optimizers),
        ]
        unique = dict(zip(map(id, found), found, strict=True))
        unique.pop(id(None), None)
        return list(unique.values())

    def trained_parameters(self) -> list[Tensor]:
        """Like `parameters`, but found again only when the modules or what the optimizers train change."""
        identities = list(map(id, parameters_of(*self.optimizers)))
        if self._trained is None or not identities or identities != self._trained[0]:
            self._trained = identities, self.parameters()
        return self._trained[1]

    def stateful_attributes(self) -> list[tuple[nn.Module, str]]:
        """Those that hold, or may come to hold, something that changes in place."""
        count = sum(map(len, map(vars, self.modules)))
        if self._stateful is None or count != self._stateful[0]:
            custom = set(self.custom_modules)
            named = ((m, name) for m in self.modules for name in [*vars(m)] if name not in TORCHS_ATTRIBUTES)
            self._stateful = count, [(m, n) for m, n in named if _may_change(vars(m).get(n), m in custom)]
        return self._stateful[1]

    def hook_tables(self) -> list[dict[int, Any]]:
        return [table for m in self.modules for table in (m._forward_pre_hooks, m._forward_hooks) if table]

    def training_batch_norms(self) -> list[nn.Module]:
        """The layers that would normalise a sample by the other samples of its batch."""
        return list(filter(_uses_the_batch, self._batch_norms))

    def describe_batch_norm(self, norm: nn.Module) -> str:
        return (
            f"BatchNorm (the {type(norm).__name__} layer {self._names.get(norm, '')!r}) is in training mode, "
            "and takes its statistics from each micro-batch instead of the whole batch. Put it in eval "
            "mode, or use GroupNorm or LayerNorm."
        )

    def devices(self) -> list[torch.device]:
        """Those on which the model computes, beginning with its first layer's. Empty if nothing tells."""
        tables = chain(self._parameters, self.buffers)
        found = (tensor for table in tables for tensor in table.values() if tensor is not None)
        if (tensor := next(found, None)) is None:
            return []
        first = tensor.device
        if first.type in ("cpu", "meta"):  # Offloaded weights rest there.
            first = execution_device(self.modules if tensor.is_meta else self._weight_movers) or first
        if first.type == "meta":
            return []
        return [first, *(other for other in accelerators_of(self.trained_parameters) if other != first)]

    def device(self) -> torch.device:
        """Where the model's first layer computes."""
        return next(iter(self.devices()), CPU)

    def path_of(self, module: nn.Module) -> str:
        return str(self._names.get(module, ""))

    def name_of(self, thing: object) -> str:
        """For messages only: this walks the model."""
        model = self.model
        named: Iterable[tuple[str, object]] = chain(
            model.named_modules(), model.named_parameters(), model.named_buffers()
        )
        name = next((name for name, candidate in named if candidate is thing), None)
        if name is None and isinstance(thing, Tensor):
            return f"a tensor of shape {tuple(thing.shape)}"
        return f"`{name or type(thing).__name__}`"

    def _survey(self) -> None:
        self._names = {module: name for name, module in self.model.named_modules()}
        self.modules = list(self._names)
        self.modules_by_id = {id(module): module for module in self.modules}
        self._submodules = [module._modules for module in self.modules]
        self._children = self._list_children()
        self._trained = None
        self._parameters = [module._parameters for module in self.modules]
        self.buffers = [module._buffers for module in self.modules]
        self._batch_norms = [module for module in self.modules if isinstance(module, _BatchNorm)]
        embeddings = (m for m in self.modules if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self.rescaling_embeddings = [embedding for embedding in embeddings if embedding.max_norm is not None]
        self._weight_movers = list(filter(moves_its_weights, self.modules))
        self.lazy = [module for module in self.modules if isinstance(module, LazyModuleMixin)]
        self.metrics = [module for module in self.modules if is_metric(module)]
        # The model, and those of its layers whose code is not torch's.
        self.custom_modules = [self.model, *filter(_is_custom, self.modules[1:])]
        self._stateful = None
        # In a model that was unpickled, these have the numbers of another process.
        self.earlier_hooks = set(chain.from_iterable(self.hook_tables()))

    def _list_children(self) -> list[Any]:
        return list(chain.from_iterable(map(_values, filter(None, self._submodules))))


def _uses_the_batch(norm: nn.Module) -> bool:
    return norm.training or norm._buffers["running_mean"] is None


def _is_custom(module: nn.Module) -> bool:
    kinds = (kind for kind in type(module).__mro__ if issubclass(kind, nn.Module))
    return not is_metric(module) and not all(kind.__module__.startswith("torch.") for kind in kinds)


def _may_change(value: object, is_in_custom_module: bool) -> bool:
    if isinstance(value, tuple):
        return not PLAIN_TYPES.issuperset(map(type, value))
    if type(value) in PLAIN_TYPES:  # A number becomes a tensor as soon as one is added to it.
        return is_in_custom_module and not isinstance(value, str | bool)
    return not inspect.isroutine(value)
