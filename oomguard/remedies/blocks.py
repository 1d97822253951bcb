"""Find the blocks of a model that are worth checkpointing."""

from __future__ import annotations

import fnmatch
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import nn

from oomguard.snapshot.variables import Globals

Span = tuple[int, int]
_HOLDERS = (nn.ModuleList, nn.ModuleDict)  # These have no forward of their own.
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NAMES_SHOWN = 12


@dataclass(eq=False)
class Block:
    """What is checkpointed as one: a module, or a `span` of a `Sequential`'s layers."""

    path: str
    module: nn.Module
    span: Span | None = None
    tier: int = 0  # 0 for the innermost blocks. Higher tiers enclose others, and are checkpointed later.
    layers: Sequence[nn.Module] = ()  # The layers in the span.
    writes: bool | None = None  # Whether it changes its inputs in place. None until it has run.
    verified: bool = False  # A recomputation has been seen to give the forward pass's output.
    globals: Globals = field(default_factory=Globals)  # Those that its code names.

    @property
    def name(self) -> str:
        return f"{self.path or 'model'}{'[{}:{}]'.format(*self.span) if self.span else ''}"

    def modules(self) -> list[nn.Module]:
        return list(self.layers) or [self.module]

    def parameters(self) -> Iterator[nn.Parameter]:
        return itertools.chain.from_iterable(module.parameters() for module in self.modules())


def find_blocks(model: nn.Module) -> list[Block]:
    """The blocks in the order to checkpoint them. Early ones come first: their activations live longest."""
    unique = {(block.module, block.span): block for block in _inside("", model, _count_layers(model))}
    return sorted(unique.values(), key=lambda block: block.tier)


def named_blocks(model: nn.Module, names: Sequence[str]) -> list[Block]:
    """The modules that `names` pick by class or by path. A `ModuleList` stands for its members."""
    modules = dict(model.named_modules())
    for name in names:
        if not any(_matches(name, path, module) for path, module in modules.items()):
            raise ValueError(f"blocks={list(names)!r}: the model has no {name!r}. {_choices(model)}")
    picked = [item for item in modules.items() if any(_matches(name, *item) for name in names)]
    members = {module: path for item in picked for path, module in _callable_members(*item)}
    return [Block(path, module) for module, path in members.items()]


def layers_of(chain: nn.Module) -> list[nn.Module]:
    """Unlike `children()`, this lists a layer each time that a `Sequential` runs it."""
    return list(cast(nn.Sequential, chain))


def _matches(name: str, path: str, module: nn.Module) -> bool:
    """Match by class, or by the end of the path, since DDP, `torch.compile` and peft add to its start."""
    by_class = any(name == base.__name__ for base in type(module).__mro__)
    tail = path.split(".")[-name.count(".") - 1 :]
    return by_class or fnmatch.fnmatchcase(".".join(tail), name)


def _choices(model: nn.Module) -> str:
    found = [(path, module) for path, module in model.named_modules() if path] or [("", model)]
    found.sort(key=lambda item: _is_layer(item[1]))
    classes = list(dict.fromkeys(type(module).__name__ for _, module in found))[:_NAMES_SHOWN]
    paths = [path for path, _ in found[:_NAMES_SHOWN]]
    return f"Its classes include {', '.join(classes)}; its paths include {', '.join(paths)}."


def _callable_members(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, _HOLDERS):
        for item in _children(path, module):
            yield from _callable_members(*item)
    else:
        yield path, module


def _inside(path: str, parent: nn.Module, model_layers: int) -> Iterator[Block]:
    repeated = _repeated(parent)
    if _is_chain(parent):
        yield from _spans(path, parent)
    for child_path, child in _children(path, parent):
        if not _is_composite(child):
            continue
        if not _should_open(child, type(child) in repeated, model_layers):
            yield Block(child_path, child)
            yield from _convolutions(child_path, child)
            continue
        yield from _inside(child_path, child, model_layers)
        if type(child) in repeated and not isinstance(child, _HOLDERS) and not _holds_shards(child):
            yield Block(child_path, child, tier=1)


def _should_open(module: nn.Module, is_repeated: bool, model_layers: int) -> bool:
    """Whether to look for blocks inside the module, and not take it as one block."""
    if isinstance(module, _HOLDERS) or _holds_shards(module) or any(map(_repeated, module.modules())):
        return True
    if is_repeated:
        return False
    is_long_chain = _is_chain(module) and sum(map(_has_matrix, module.children())) > 3
    has_many_parts = sum(map(_is_composite, module.children())) > 2
    return is_long_chain or has_many_parts or 2 * _count_layers(module) > model_layers


def _spans(path: str, chain: nn.Module) -> Iterator[Block]:
    """Cut a `Sequential` before each layer with a weight matrix, and group the pieces by halves."""
    layers = layers_of(chain)
    starts = [index for index, layer in enumerate(layers) if index == 0 or _has_matrix(layer)]
    edges = [*starts, len(layers)]
    for start, stop in itertools.pairwise(edges):
        if stop - start > 1:
            yield Block(path, chain, (start, stop), int(_is_composite(layers[start])), layers[start:stop])
    for tier, span in _first_halves(edges, tier=2):
        yield Block(path, chain, span, tier, layers[slice(*span)])


def _convolutions(path: str, block: nn.Module) -> Iterator[Block]:
    """A U-Net's peak is inside one block at full resolution, so that block is worth cutting further."""
    for inner_path, inner in block.named_modules(prefix=path):
        if _is_chain(inner) and sum(isinstance(layer, _CONVOLUTIONS) for layer in inner.children()) > 1:
            yield from (replace(span, tier=span.tier + 1) for span in _spans(inner_path, inner))


def _first_halves(edges: list[int], tier: int) -> Iterator[tuple[int, Span]]:
    """Nested groups that keep about log2(n) of n inputs. A last half is needed at once, so it is left."""
    middle = len(edges) // 2
    if middle < 2:
        return
    yield tier, (edges[0], edges[middle])
    yield from _first_halves(edges[: middle + 1], tier + 1)
    yield from _first_halves(edges[middle:], tier)


def _children(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield f"{path}.{name}" if path else name, child


def _repeated(module: nn.Module) -> set[type]:
    """The classes of block that a list of modules holds more than once."""
    if not isinstance(module, (nn.Sequential, *_HOLDERS)):
        return set()
    counts = Counter(type(child) for child in module.children() if _is_composite(child))
    return {kind for kind, count in counts.items() if count > 1}


def _is_chain(module: nn.Module) -> bool:
    is_stock = isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
    return is_stock and "forward" not in vars(module) and not _holds_shards(module)


def _is_layer(module: nn.Module) -> bool:
    return all(name == "parametrizations" for name, _ in module.named_children())


def _is_composite(module: nn.Module) -> bool:
    """Whether it has several layers and some parameters. Metrics and TorchScript cannot be patched."""
    is_for_metrics = any(base.__module__.startswith("torchmetrics.") for base in type(module).__mro__)
    if _is_layer(module) or is_for_metrics or isinstance(module, torch.jit.ScriptModule):
        return False
    return next(module.parameters(), None) is not None


def _has_matrix(module: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(one) or one.dim() > 1 for one in module.parameters())


def _count_layers(module: nn.Module) -> int:
    return sum(_is_layer(inner) for inner in module.modules())


def _holds_shards(module: nn.Module) -> bool:
    """FSDP2's hooks are collectives, so they must stay outside whatever is run twice."""
    return any(hasattr(inner, "reshard") for inner in module.modules() if inner is not module)
