"""The remedy "checkpointing" finds a model's blocks, and recomputes them in the backward pass.

Blocks are a transformer's layers, those in a ResNet's stages, a U-Net's levels, and runs of layers in a
`Sequential`. If those are not enough, a `Sequential`'s blocks are grouped. That cannot be done in a
`ModuleList`, under FSDP2, or once its `forward` has been replaced, as Accelerate's mixed precision does to
the outermost module. `recompute.py` runs each block, and says when it cannot.
"""

from __future__ import annotations

import fnmatch
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, cast

import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from oomguard.compiling import EagerBlock, compiled_within, uncompiled
from oomguard.patching import routed
from oomguard.remedies.base import Plan, Remedy, RemedyScope
from oomguard.remedies.recompute import Block, BlockCalls, CannotCheckpoint, Forward, why_recomputation_failed

_HOLDERS = (nn.ModuleList, nn.ModuleDict)  # These have no forward of their own.
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NAMES_SHOWN = 12

_is_exempt: ContextVar[Callable[[Block], bool]] = ContextVar("is_exempt", default=lambda block: False)


@contextmanager
def exempting(blocks: Callable[[Block], bool]) -> Iterator[None]:
    """Run these blocks without a checkpoint, for a remedy that takes care of them itself."""
    token = _is_exempt.set(blocks)
    try:
        yield
    finally:
        _is_exempt.reset(token)


class Checkpointing(Remedy):
    """At level n, this checkpoints the first n of the model's blocks. They are patched for one attempt."""

    title = "activation checkpointing"
    participle = "checkpointed"
    offer = "it recomputes activations instead of keeping them, and the result stays the same"
    advice = "turn on the model's own activation checkpointing"
    helps_evaluation = False
    helps_paging = True

    def __init__(self, scope: RemedyScope) -> None:
        super().__init__(scope)
        model, names = scope.model_index.model, scope.options.blocks
        self._named = None if names is None else named_blocks(model, names)
        wrappers = scope.model_index.data_parallel_wrappers()
        self._is_replicated = any(len(wrapper.device_ids) > 1 for wrapper in wrappers)

    @functools.cached_property
    def blocks(self) -> list[Block]:
        return find_blocks(self.scope.model_index.model) if self._named is None else self._named

    @classmethod
    def describe(cls, plan: Plan, level: int) -> str:
        return f"with activation checkpointing in {level} block{'s' * (level > 1)}"

    def levels_to_try(self) -> Sequence[int]:
        return (len(self.blocks),)

    def why_unusable(self, device: torch.device) -> str | None:
        if self._is_replicated:
            return "nn.DataParallel would run the first GPU's checkpointed blocks on every GPU"
        return None if self.blocks else "the model has no blocks of several layers; name some with `blocks=`"

    def model_has_changed(self) -> None:
        vars(self).pop("blocks", None)
        if (names := self.scope.options.blocks) is not None:
            with suppress(ValueError):  # A name that no longer matches must not end a healthy run.
                self._named = named_blocks(self.scope.model_index.model, names)

    @contextmanager
    def around_attempt(self, level: int) -> Iterator[None]:
        with BlockCalls() as calls:
            # Compiled code would miss the patches, or be compiled again for each choice of blocks.
            eager = calls.enter_context(uncompiled())
            for module in _innermost(self.blocks):
                calls.enter_context(routed(module, "forward", _as_compiled, eager))
            _patch(self.blocks[:level], calls)
            try:
                yield
            except RuntimeError as error:
                if reason := why_recomputation_failed(error):
                    raise CannotCheckpoint(reason) from error
                raise
            self.was_idle = not calls.blocks


def _innermost(blocks: list[Block]) -> list[nn.Module]:
    """List the modules that are blocks and hold no other, so that no patch lies inside them."""
    patchable = {block.module for block in blocks}
    whole = patchable - {block.module for block in blocks if block.span}
    return [module for module in whole if len(patchable.intersection(module.modules())) == 1]


def _as_compiled(eager: EagerBlock, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Keep compiled what a block compiles by itself. Eager FlexAttention would hold all its scores."""
    if is_in_torch_dispatch_mode():  # The guard is watching the operators, which compiling would hide.
        return forward(*args, **kwargs)
    with compiled_within(eager):
        return forward(*args, **kwargs)


def _patch(blocks: list[Block], calls: BlockCalls) -> None:
    """Checkpoint these blocks. Spans go first, so that a whole `Sequential` encloses its own spans."""
    chains: dict[nn.Module, dict[int, list[Block]]] = {}
    for block in sorted(blocks, key=lambda block: len(block.layers)):
        if block.span:
            chains.setdefault(block.module, {}).setdefault(block.span[0], []).append(block)
    for chain, spans in chains.items():
        layers = _layers_of(chain)
        calls.enter_context(
            routed(chain, "forward", _in_place_of, _chained(layers, 0, len(layers), spans, calls))
        )
    for block in blocks:
        if not block.span:
            calls.enter_context(routed(block.module, "forward", _checkpointed, calls, block))


def _in_place_of(chained: Forward, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return chained(*args, **kwargs)


def _checkpointed(calls: BlockCalls, block: Block, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if _is_exempt.get()(block):
        return forward(*args, **kwargs)
    return calls.run(block, forward, *args, **kwargs)


def _chained(
    layers: list[nn.Module], start: int, stop: int, spans: dict[int, list[Block]], calls: BlockCalls
) -> Forward:
    """Return a function that runs these layers of a `Sequential`, with the spans checkpointed.

    Spans may nest. `spans` lists those that start at each layer, the longest last, and is used up.
    """
    steps: list[Forward] = []
    while start < stop:
        if spans.get(start):
            block = spans[start].pop()
            inner = _chained(layers, start, start + len(block.layers), spans, calls)
            steps.append(functools.partial(_checkpointed, calls, block, inner))
            start += len(block.layers)
        else:
            steps.append(layers[start])
            start += 1

    def run(input: Any) -> Any:
        for step in steps:
            input = step(input)
        return input

    return run


# Finding the blocks.


def find_blocks(model: nn.Module) -> list[Block]:
    """List the blocks in the order to checkpoint them: early ones first, whose activations live longest."""
    unique = {(block.module, block.span): block for block in _inside("", model, _count_layers(model))}
    return sorted(unique.values(), key=lambda block: block.tier)


def named_blocks(model: nn.Module, names: Sequence[str]) -> list[Block]:
    """List the modules that `names` pick by class or by path. A `ModuleList` stands for its members."""
    modules = dict(model.named_modules())
    for name in names:
        if not any(_matches(name, path, module) for path, module in modules.items()):
            raise ValueError(f"blocks={list(names)!r}: the model has no {name!r}. {_choices(model)}")
    picked = [item for item in modules.items() if any(_matches(name, *item) for name in names)]
    members = {module: path for item in picked for path, module in _callable_members(*item)}
    return [Block(path, module) for module, path in members.items()]


def _layers_of(chain: nn.Module) -> list[nn.Module]:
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
    """Tell whether to look for blocks inside the module, and not take it as one block."""
    if isinstance(module, _HOLDERS) or _holds_shards(module) or any(map(_repeated, module.modules())):
        return True
    if is_repeated:
        return False
    is_long_chain = _is_chain(module) and sum(map(_has_matrix, module.children())) > 3
    has_many_parts = sum(map(_is_composite, module.children())) > 2
    return is_long_chain or has_many_parts or 2 * _count_layers(module) > model_layers


def _spans(path: str, chain: nn.Module) -> Iterator[Block]:
    """Cut a `Sequential` before each layer with a weight matrix, and group the pieces by halves."""
    layers = _layers_of(chain)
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


def _first_halves(edges: list[int], tier: int) -> Iterator[tuple[int, tuple[int, int]]]:
    """Nest groups so that about log2(n) of n inputs are kept. A last half is needed at once, and is left."""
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
    """Return the classes of block that a list of modules holds more than once."""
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
    """Tell whether it has several layers and some parameters. Metrics and TorchScript cannot be patched."""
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
