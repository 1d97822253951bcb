"""The remedy "checkpointing", which recomputes the activations of blocks in the backward pass."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import CheckpointError

from oomguard.compiling import EagerBlock, compiled_within, uncompiled
from oomguard.patching import patched, routed
from oomguard.remedies.base import Plan, Remedy, RemedyScope
from oomguard.remedies.blocks import Block, Span, find_blocks, layers_of, named_blocks
from oomguard.remedies.recompute import BlockCall, CannotCheckpoint

Forward = Callable[..., Any]

_is_exempt: ContextVar[Callable[[Block], bool]] = ContextVar("is_exempt", default=lambda block: False)


@contextmanager
def exempting(blocks: Callable[[Block], bool]) -> Iterator[None]:
    """Meanwhile, these blocks run without a checkpoint. It is for a remedy that takes care of them itself."""
    token = _is_exempt.set(blocks)
    try:
        yield
    finally:
        _is_exempt.reset(token)


class Checkpointing(Remedy):
    """At level n, checkpoints the first n of the model's blocks. Between attempts the model is untouched."""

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
        calls = _Calls()
        try:
            with ExitStack() as stack:
                # Compiled code would miss the patches, or be compiled again for each choice of blocks.
                eager = stack.enter_context(uncompiled())
                for module in _innermost(self.blocks):
                    stack.enter_context(routed(module, "forward", _as_compiled, eager))
                _patch(self.blocks[:level], calls, stack)
                yield
        except CheckpointError as error:
            raise CannotCheckpoint("a checkpointed block ran differently the second time") from error
        except RuntimeError as error:
            if "saved tensor hooks" in str(error):
                raise CannotCheckpoint("the step uses torch.func, which cannot be checkpointed") from error
            raise
        finally:
            self.was_idle = calls.none_was_made
            for call in list(calls):
                call.release()


class _Calls(weakref.WeakSet[BlockCall]):
    """The checkpointed calls of one attempt whose graphs are still alive."""

    none_was_made = True


def _innermost(blocks: list[Block]) -> list[nn.Module]:
    """The modules that are blocks and hold no other, so that no patch lies inside them."""
    patchable = {block.module for block in blocks}
    whole = patchable - {block.module for block in blocks if block.span}
    return [module for module in whole if len(patchable.intersection(module.modules())) == 1]


def _as_compiled(eager: EagerBlock, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Keep compiled what a block compiles by itself. Eager FlexAttention would hold all its scores."""
    if is_in_torch_dispatch_mode():  # The guard is watching the operators, which compiling would hide.
        return forward(*args, **kwargs)
    with compiled_within(eager):
        return forward(*args, **kwargs)


def _patch(blocks: list[Block], calls: _Calls, stack: ExitStack) -> None:
    """Checkpoint these blocks. Spans go first, so that a whole `Sequential` encloses its own spans."""
    chains: dict[nn.Module, list[tuple[Span, Block]]] = {}
    for block in blocks:
        if block.span:
            chains.setdefault(block.module, []).append((block.span, block))
    for chain, spans in chains.items():
        spans.sort(key=lambda item: (-item[0][0], item[0][1]))
        layers = layers_of(chain)
        stack.enter_context(patched(chain, "forward", _chained(layers, (0, len(layers)), spans, calls)))
    for block in blocks:
        if not block.span:
            forward = block.module.forward
            replacement = functools.wraps(forward)(_checkpointed(block, forward, calls))
            stack.enter_context(patched(block.module, "forward", replacement))


def _checkpointed(block: Block, forward: Forward, calls: _Calls) -> Forward:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or _is_exempt.get()(block):
            return forward(*args, **kwargs)
        call = BlockCall(block, forward)
        calls.add(call)
        calls.none_was_made = False
        return call.run(args, kwargs)

    return run


def _chained(layers: list[nn.Module], span: Span, spans: list[tuple[Span, Block]], calls: _Calls) -> Forward:
    """Run a `span` of a `Sequential`'s layers, with the `spans` inside it checkpointed.

    The spans may nest. They are popped from the end of the list, where the first and longest is.
    """
    steps: list[Forward] = []
    position, stop = span
    while position < stop:
        if spans and spans[-1][0][0] == position:
            inner, block = spans.pop()
            steps.append(_checkpointed(block, _chained(layers, inner, spans, calls), calls))
            position = inner[1]
        else:
            steps.append(layers[position])
            position += 1

    def run(input: Any) -> Any:
        for step in steps:
            input = step(input)
        return input

    return run
