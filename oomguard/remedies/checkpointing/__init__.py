"""Switch activation checkpointing on for the length of one attempt."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import CheckpointError

from oomguard.patching import patched, routed
from oomguard.remedies.checkpointing.blocks import Block, Span, find_blocks, layers_of, named_blocks
from oomguard.remedies.checkpointing.recompute import BlockCall, CannotCheckpoint

Forward = Callable[..., Any]


class Checkpointer:
    """Checkpoints the first so many of a model's blocks. Between attempts the model is untouched."""

    def __init__(self, model: nn.Module, names: Sequence[str] | None) -> None:
        self._model, self._names = model, names
        self._named = None if names is None else named_blocks(model, names)
        self._dropped_because: str | None = None

    @functools.cached_property
    def blocks(self) -> list[Block]:
        return find_blocks(self._model) if self._named is None else self._named

    def forget_blocks(self) -> None:
        """Layers have come or gone, so the blocks are found again when they are next needed."""
        if self._dropped_because is None:
            vars(self).pop("blocks", None)
        if self._names is not None:
            with suppress(ValueError):  # A name that matches no longer must not end a healthy run.
                self._named = named_blocks(self._model, self._names)

    def drop(self, reason: str) -> None:
        self.blocks, self._dropped_because = [], reason

    def obstacle(self) -> str | None:
        if self._dropped_because is not None:
            return self._dropped_because
        return None if self.blocks else "the model has no blocks of several layers; name some with `blocks=`"

    @contextmanager
    def applied(self, count: int) -> Iterator[None]:
        calls: weakref.WeakSet[BlockCall] = weakref.WeakSet()
        try:
            with ExitStack() as stack:
                # Compiled code would miss the patches, or be compiled again for each choice of blocks.
                eager: Any = torch.compiler.set_stance("force_eager")
                stack.enter_context(eager)
                for module in _innermost(self.blocks):
                    stack.enter_context(routed(module, "forward", _as_compiled, eager.prev.stance))
                _patch(self.blocks[:count], calls, stack)
                yield
        except CheckpointError as error:
            raise CannotCheckpoint("a checkpointed block ran differently the second time") from error
        except RuntimeError as error:
            if "saved tensor hooks" in str(error):
                raise CannotCheckpoint("the step uses torch.func, which cannot be checkpointed") from error
            raise
        finally:
            for call in list(calls):
                call.release()


def _innermost(blocks: list[Block]) -> list[nn.Module]:
    """The blocks that hold no other, so that no patch lies inside them."""
    patchable = {block.module for block in blocks}
    holds_none = (block for block in blocks if len(patchable.intersection(block.module.modules())) == 1)
    chains = {block.module for block in blocks if block.span}
    return [block.module for block in holds_none if block.module not in chains]


def _as_compiled(stance: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """What a block compiles by itself stays compiled. FlexAttention would otherwise hold all its scores."""
    if is_in_torch_dispatch_mode():  # The guard is watching the operators, which compiling would hide.
        return forward(*args, **kwargs)
    with torch.compiler.set_stance(stance):
        return forward(*args, **kwargs)


def _patch(blocks: list[Block], calls: weakref.WeakSet[BlockCall], stack: ExitStack) -> None:
    """Chains go first, so that a block that is a whole chain encloses its spans."""
    chains: dict[nn.Module, dict[Span, Block]] = {}
    for block in blocks:
        if block.span:
            chains.setdefault(block.module, {})[block.span] = block
    for chain, spans in chains.items():
        layers = layers_of(chain)
        stack.enter_context(patched(chain, "forward", _chained(layers, (0, len(layers)), spans, calls)))
    for block in blocks:
        if not block.span:
            forward = block.module.forward
            replacement = functools.wraps(forward)(_checkpointed(block, forward, calls))
            stack.enter_context(patched(block.module, "forward", replacement))


def _checkpointed(block: Block, forward: Forward, calls: weakref.WeakSet[BlockCall]) -> Forward:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        call = BlockCall(block, forward)
        calls.add(call)
        return call.run(args, kwargs)

    return run


def _chained(
    layers: list[nn.Module], span: Span, spans: dict[Span, Block], calls: weakref.WeakSet[BlockCall]
) -> Forward:
    """Run a `span` of a `Sequential`'s layers, with the `spans` inside it checkpointed. They may nest."""
    steps: list[Forward] = []
    position, stop = span
    while position < stop:
        inner = max((other for other in spans if other[0] == position and other[1] <= stop), default=None)
        if inner is None:
            steps.append(layers[position])
        else:
            others = {other: block for other, block in spans.items() if other != inner}
            steps.append(_checkpointed(spans[inner], _chained(layers, inner, others, calls), calls))
        position = inner[1] if inner else position + 1

    def run(input: Any) -> Any:
        for step in steps:
            input = step(input)
        return input

    return run
