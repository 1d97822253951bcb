"""Runs the submodules that treat each sample on its own in chunks, which the backward pass computes again.

The outermost such module is found by trying: a module that fails its check runs whole, and the modules
inside it get their turn.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.module import _global_backward_hooks, _global_forward_hooks, _global_forward_pre_hooks
from torch.nn.parallel import DistributedDataParallel

from oomguard.backoff import Backoff
from oomguard.batches.tree import Path
from oomguard.caveats import Caveat
from oomguard.errors import CannotRecover, Restart
from oomguard.model_index import ModelIndex
from oomguard.objects import is_metric
from oomguard.patching import routed
from oomguard.remedies.blocks import Block
from oomguard.remedies.checkpointing import exempting
from oomguard.remedies.logits import ChunkedHeads, is_recomputed_later
from oomguard.remedies.recompute import BlockCall
from oomguard.remedies.rows import (
    USES_WHAT_WAS_LEFT_OUT,
    Arguments,
    EncoderSubject,
    JoinedOutput,
    ModuleState,
    NotChunkable,
    Unused,
    call_on,
    setting,
)
from oomguard.remedies.search import even_sizes
from oomguard.snapshot.gradients import ADDED_IN_HALF_PRECISION
from oomguard.split.findings import repeats
from oomguard.tensors import PLAIN_TENSORS, nodes_below

# Adds up the chunks' gradients of half-precision weights in float32, as one kernel on all rows does.


def sum_in_float32(outputs: Iterable[Tensor], parameters: Iterable[Tensor], hooks: ExitStack) -> None:
    """Take each gradient for these parameters off its way to autograd, which would add them in 16 bits."""
    halves = (one for one in parameters if one.element_size() <= 2 and type(one) in PLAIN_TENSORS)
    sums = {id(one): _Sum() for one in halves if one.requires_grad}
    for node in nodes_below([one.grad_fn for one in outputs] if sums else []):
        if own := sums.get(id(getattr(node, "variable", None))):
            hooks.enter_context(node.variable.register_hook(own.deliver))
        targets = [sums.get(id(getattr(child, "variable", None))) for child, _ in node.next_functions]
        if any(targets):
            hooks.enter_context(node.register_hook(partial(_divert, targets)))


class _Sum:
    _total: Tensor | None = None

    def take(self, gradient: Tensor | None) -> Tensor | None:
        """Returns what autograd gets in its place: zeros once, so that it calls `deliver`."""
        if gradient is None or gradient.is_sparse or gradient.requires_grad:
            return gradient
        if self._total is not None:
            self._total.add_(gradient)
            return None
        self._total = gradient.float()
        return gradient.new_zeros(()).expand_as(gradient)

    def deliver(self, from_elsewhere: Tensor) -> Tensor | None:
        total, self._total = self._total, None
        return None if total is None else total.add_(from_elsewhere).to(from_elsewhere.dtype)


def _divert(
    targets: Sequence[_Sum | None], gradients: Sequence[Tensor | None], _: object
) -> tuple[Tensor | None, ...]:
    return tuple(one if own is None else own.take(one) for own, one in zip(targets, gradients, strict=True))


_MAX_KINDS = 16  # Of calls, for each module. The oldest is forgotten, and checked again.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Threads that evaluate share the modules, so only one of them may patch those at a time.
_PATCHING = threading.Lock()


@dataclass
class _Verdict:
    """What the last check of one kind of call has found."""

    passes: bool
    repeats: Backoff = field(default_factory=repeats)


class Encoder:
    """A module that might be chunked, and what the run has shown about it.

    Attributes:
        needed: The large fields of its output that the step uses.
        has_left_tensors: Its last check left tensors behind. After a second, a cache cannot explain that.
        shortfall: Why it last ran whole, for the diagnosis.
    """

    def __init__(self, path: str, module: nn.Module) -> None:
        self.block, self._modules = Block(path, module), list(module.modules())
        self._norms = [one for one in self._modules if isinstance(one, _BatchNorm)]
        self.verdicts: dict[Hashable, _Verdict] = {}
        self.needed: set[Path] = set()
        self.shortfall: str | None = None
        self.has_left_tensors = self._is_ruled_out = False

    def may_be_independent(self) -> bool:
        return not (
            self._is_ruled_out or any(one.training or one.running_mean is None for one in self._norms)
        )

    def has_hooks_inside(self) -> bool:
        """They would see each chunk, and twice. The module's own hooks run outside its `forward`."""
        inside = (getattr(module, name) for module in self._modules[1:] for name in _HOOKS)
        return any((_global_forward_hooks, _global_forward_pre_hooks, _global_backward_hooks, *inside))

    def settings(self) -> Hashable:
        """Its flags and numbers, such as `training`. A change in them calls for another check."""
        values = (value for module in self._modules for value in vars(module).values())
        return tuple(setting(value) for value in values if isinstance(value, str | int | float))

    def runs_whole(self, because: str) -> None:
        self.shortfall = f"`{self.block.name}` could not run in chunks, because {because}."

    def rule_out(self, because: str) -> None:
        self._is_ruled_out = True
        self.runs_whole(because)

    def refuse(self, because: str, torn: bool = False) -> NoReturn:
        self.rule_out(because)
        if torn:
            raise CannotRecover(f'{self.shortfall} Take "chunking" out of `remedies`.', torn=True)
        raise Restart(f"`{self.block.name}` cannot run in chunks")


def find_encoders(model_index: ModelIndex) -> list[Encoder]:
    """The modules that have several layers with parameters, the outer ones first."""
    if any(len(wrapper.device_ids) > 1 for wrapper in model_index.data_parallel_wrappers()):
        return []  # Each GPU's replica would call the first GPU's patched `forward`.
    found = filter(_is_candidate, model_index.modules)
    return [Encoder(model_index.path_of(module), module) for module in found]


def _is_candidate(module: nn.Module) -> bool:
    inside = list(module.modules())
    if isinstance(module, torch.jit.ScriptModule) or type(module).forward is nn.Module.forward:
        return False
    keeps_count = any(is_metric(one) or isinstance(one, DistributedDataParallel) for one in inside)
    return not keeps_count and sum(bool(one._parameters) for one in inside) > 1


class ChunkedEncoders:
    """Patches the encoders for each call of the step.

    Attributes:
        caveat: Set if an encoder has failed a repeated check, after batches that relied on the one before.
    """

    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index = model_index
        self.caveat: Caveat | None = None
        self._used: set[Encoder] = set()
        self._calls: weakref.WeakSet[BlockCall] = weakref.WeakSet()
        self._hooks = ExitStack()

    @contextmanager
    def attempt(self) -> Iterator[set[Encoder]]:
        """Yields the encoders that have run in chunks."""
        self._used = set()
        try:
            with self._hooks:
                yield self._used
        finally:
            for call in list(self._calls):
                call.release()

    @contextmanager
    def forward(
        self, encoders: Sequence[Encoder], chunks: int, nests: bool, heads: ChunkedHeads, device: torch.device
    ) -> Iterator[None]:
        """With `nests`, blocks inside a chunk are checkpointed too, if that remedy is on."""
        with ExitStack() as stack:
            run = _Pass(chunks, nests, heads, device)
            if _PATCHING.acquire(blocking=False):
                stack.callback(_PATCHING.release)
                for encoder in filter(Encoder.may_be_independent, encoders):
                    stack.enter_context(routed(encoder.block.module, "forward", self._call, run, encoder))
            try:
                yield
            except Exception as error:
                if run.must_restart:  # TorchScript turns a `Restart` into an error of its own.
                    raise Restart(USES_WHAT_WAS_LEFT_OUT) from error
                raise
        run.is_over = True
        for encoder, path, unused in run.unused:
            if unused() is not None:  # It has outlived the step, and may be read later.
                run.note_needed(encoder, path)
        if run.must_restart:
            raise Restart(USES_WHAT_WAS_LEFT_OUT)

    def _call(
        self, run: _Pass, encoder: Encoder, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if threading.get_ident() != run.thread or run.heads.is_paused or is_recomputed_later():
            return forward(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        if arguments.rows < 2 or torch._C._are_functorch_transforms_active():
            return forward(*args, **kwargs)
        if encoder.has_hooks_inside():
            encoder.runs_whole("hooks on its layers would see each chunk")
            return forward(*args, **kwargs)
        sizes = even_sizes(arguments.rows, min(run.chunks, arguments.rows))
        run.heads.is_paused = True
        try:
            alone = partial(_without_checkpointing, forward)
            if self._is_independent(run, encoder, forward if run.nests else alone, arguments):
                self._used.add(encoder)
                run.heads.follows_encoder = True
                return self._in_chunks(run, encoder, forward if run.nests else alone, arguments, sizes)
        finally:
            run.heads.is_paused = False
        return forward(*args, **kwargs)

    def _is_independent(
        self, run: _Pass, encoder: Encoder, forward: Callable[..., Any], arguments: Arguments
    ) -> bool:
        kind = arguments.kind(), encoder.settings(), torch.is_grad_enabled()
        earlier, is_second_look = encoder.verdicts.get(kind), encoder.has_left_tensors
        if earlier is not None and not is_second_look and not earlier.repeats.due():
            return earlier.passes
        state, products, reason = ModuleState(encoder.block), run.heads.products, None
        check = EncoderSubject(forward, encoder.block, arguments)
        try:
            check.require_independence(self._model_index, run.device)
        except NotChunkable as error:
            reason = str(error)
        finally:
            if has_changed := state.has_changed():
                state.undo()
        has_left_tensors = check.effects.has_left_tensors()
        encoder.has_left_tensors = has_left_tensors and not (is_second_look or has_changed or reason)
        if encoder.has_left_tensors:
            raise Restart(f"the check of `{encoder.block.name}` has left tensors behind")
        if has_changed:
            reason = "each call changes its state"
        elif has_left_tensors:
            reason = reason or "it hands on tensors in another way than by its output"
        passes = reason is None and run.heads.products == products  # Logits are better left to their head.
        if reason is not None:
            encoder.runs_whole(reason)
            if earlier is not None and earlier.passes:
                text = f"`{encoder.block.name}` ran in chunks until a repeated check found that {reason}"
                self.caveat = Caveat("chunking_unchecked", f"{text}.", "It runs whole from now on.")
        encoder.verdicts[kind] = _Verdict(passes) if earlier is None else _Verdict(passes, earlier.repeats)
        if len(encoder.verdicts) > _MAX_KINDS:
            del encoder.verdicts[next(iter(encoder.verdicts))]
        if reason is not None and (has_changed or has_left_tensors or check.effects.numbers_read):
            encoder.rule_out(reason)  # A step that calls it often would otherwise start again without end.
            raise Restart(f"the check of `{encoder.block.name}` has left a trace")
        return passes

    def _in_chunks(
        self,
        run: _Pass,
        encoder: Encoder,
        forward: Callable[..., Any],
        arguments: Arguments,
        sizes: Sequence[int],
    ) -> Any:
        def recomputed(*args: Any, **kwargs: Any) -> Any:
            self._calls.add(call := BlockCall(encoder.block, forward, encoder.refuse))
            return call.run(args, kwargs)

        run_chunk = recomputed if torch.is_grad_enabled() else forward
        first, *others = arguments.pieces(sizes)
        try:
            result = call_on(first, run_chunk)
            joined = JoinedOutput(result, encoder.needed)
            while others:
                joined.add(call_on(others.pop(0), run_chunk))
        except NotChunkable as error:
            encoder.refuse(str(error))
        if len(sizes) > ADDED_IN_HALF_PRECISION:
            sum_in_float32(joined.parts(), encoder.block.parameters(), self._hooks)
        output = joined.build(partial(run.note_needed, encoder), partial(run.check_link, encoder))
        run.unused += [(encoder, path, unused) for path, unused in joined.unused]
        return arguments.deliver(output, result.filled)


@dataclass
class _Pass:
    """One call of the step."""

    chunks: int
    nests: bool
    heads: ChunkedHeads
    device: torch.device
    thread: int = field(default_factory=threading.get_ident)
    unused: list[tuple[Encoder, Path, weakref.ref[Unused]]] = field(default_factory=list)
    must_restart: bool = False
    is_over: bool = False

    def note_needed(self, encoder: Encoder, path: Path) -> None:
        encoder.needed.add(path)
        self.must_restart = True

    def check_link(self, encoder: Encoder, source_was_touched: bool) -> None:
        """A gradient that arrives before the step is over may be on its way to `autograd.grad`'s caller."""
        if source_was_touched or not self.is_over:
            encoder.refuse("the step relies on one of its outputs being computed from another")


def _without_checkpointing(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with exempting(lambda block: True):
        return forward(*args, **kwargs)
