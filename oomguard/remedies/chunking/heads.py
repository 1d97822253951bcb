"""Finds a language model's output layer, and has it return logits that are computed in chunks of tokens.

A contrastive loss's scores, of each embedding against all the others, are such logits too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from oomguard.errors import Restart
from oomguard.introspection.tensors import PLAIN_TENSORS, is_dense
from oomguard.paging.card import card_of
from oomguard.remedies.checkpointing.blocks import Block
from oomguard.remedies.chunking.formula import Call, Modes, Operand, with_tensors
from oomguard.remedies.chunking.logits import UNKNOWN, LazyLogits, is_recomputed_later, loss_in_chunks
from oomguard.remedies.chunking.writes import WriteWatch

_MOST_HEADS = 3  # For one vocabulary, with LoRA's. More layers of that width are a coincidence.
_MANY_CLASSES = 2048  # A last layer this wide is a head even if no embedding has its size.
_MANY_SCORES = 4  # For each embedding, this many times its length.
_PRODUCTS = (Tensor.__matmul__, Tensor.matmul, torch.matmul, Tensor.mm, torch.mm)


class Heads:
    """The weights that map a hidden state to a vocabulary, and what the run has shown about their logits.

    Attributes:
        weights: By `id`. An embedding's counts too, since a model may multiply by it directly.
        defers: The logits may be computed only when they are used.
        defers_scores: So may the scores between embeddings.
        chunks_loss: The cross-entropy of ordinary logits may be computed in chunks.
        shortfall: Why one of those is false.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        embeddings = [one for one in modules if isinstance(one, nn.Embedding) and not one.sparse]
        linears = [
            one for one in modules if isinstance(one, nn.Linear) and one.out_features > one.in_features
        ]
        sizes = {one.num_embeddings for one in embeddings}
        last = next((one for one in reversed(modules) if isinstance(one, nn.Linear)), None)
        if last is not None and last.out_features >= max(_MANY_CLASSES, 4 * last.in_features):
            sizes.add(last.out_features)
        self._modules: set[nn.Module] = {one for one in embeddings if one.num_embeddings > one.embedding_dim}
        for size in sizes:
            matching = [one for one in linears if one.out_features == size]
            self._modules.update(matching if len(matching) <= _MOST_HEADS else matching[-1:])
        weights = filter(
            lambda one: one is not None, (one._parameters.get("weight") for one in self._modules)
        )
        self.weights: dict[int, Any] = {id(one): one for one in weights if type(one) in PLAIN_TENSORS}
        self._linears = {one for one in self._modules if isinstance(one, nn.Linear)}
        self.vocabulary = max((one.out_features for one in self._linears), default=0)
        self.defers = self.defers_scores = self.chunks_loss = True
        self.shortfall: str | None = None

    def are_in(self, block: Block) -> bool:
        """Such a block must not be checkpointed, or it would compute the whole logits."""
        return any(not self._linears.isdisjoint(module.modules()) for module in block.modules())


class ChunkedHeads(TorchFunctionMode):
    """Makes the heads' logits lazy for one call of the step.

    Attributes:
        is_paused: An encoder is running, whose output must be real.
        follows_encoder: An encoder has run in chunks, so a large product may be one of its embeddings.
        products: How often a head has run, lazily or not.
    """

    def __init__(self, heads: Heads, chunks: int, keeps_logits: bool) -> None:
        super().__init__()
        self._heads, self._chunks, self._keeps_logits = heads, chunks, keeps_logits
        self._living = WeakIdKeyDictionary()
        self._writes = WriteWatch()
        self._fewest_tokens, self._is_over, self._restart = 4, False, ""
        self.has_chunked = self.is_paused = self.follows_encoder = False
        self._has_deferred = self._has_deferred_scores = False
        self.products = 0

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            try:
                with self:
                    yield
            except Exception:
                if not self._restart:
                    raise
            if self._restart:  # The step may have caught the exception, or TorchScript reworded it.
                raise Restart(self._restart)
            if self._writes.has_seen_a_write():
                self.give_up("the step writes to them, or to what they are made from, after using them")
            if self._living and not self._keeps_logits:
                self.give_up("the evaluation step returns or keeps them")
            self._copy_what_they_read()
        finally:
            self._is_over, self._writes = True, WriteWatch()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = UNKNOWN, kwargs or {}
        if not torch.compiler.is_compiling():
            if func is F.linear and len(args) > 1:
                result = self._linear(*args, **kwargs)
            elif func in _PRODUCTS and len(args) == 2 and not kwargs and type(args[1]) is Tensor:
                is_head = id(args[1]._base) in self._heads.weights and args[1].ndim == 2
                result = self._linear(args[0], args[1].t()) if is_head else self._scores(*args)
            elif func is F.cross_entropy:
                result = self._cross_entropy(args[0], args[1], kwargs)
        return func(*args, **kwargs) if result is UNKNOWN else result

    # What the logits ask of this pass.

    def tokens_per_chunk(self, tokens: int) -> int:
        return max(-(-tokens // self._chunks), self._fewest_tokens)

    def operand(self, tensor: Tensor, by_row: bool) -> Operand:
        """It is read later than the step meant to, so a write in between must be ruled out or noticed."""
        if self._is_over or (tensor.is_inference() and not isinstance(tensor, nn.Parameter)):
            return Operand(tensor.clone(), by_row)
        self._writes.add(tensor)
        return Operand(tensor, by_row)

    def note(self, logits: LazyLogits) -> None:
        self._living[logits] = None

    def give_up(self, because: str) -> NoReturn:
        heads = self._heads
        if self._has_deferred_scores:  # If a head was at fault, the next attempt will show it.
            heads.defers_scores, what = False, "scores between the samples"
        else:
            heads.chunks_loss &= self._has_deferred
            heads.defers, what = False, "logits"
        heads.shortfall = f"The {what} could not be computed in chunks, because {because}."
        self._restart = "its logits are needed whole"
        raise Restart(self._restart)

    def _linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        own = self._heads.weights.get(id(weight), self._heads.weights.get(id(weight._base)))
        if own is None or weight.shape != own.shape or type(hidden) is not Tensor or hidden.is_nested:
            return UNKNOWN
        self.products += 1
        # Each chunk has a gradient of the weight's size, beside which fewer tokens would save nothing.
        self._fewest_tokens = max(self._fewest_tokens, min(weight.shape) // 8)
        if not (self._heads.defers and hidden.ndim > 1 and self._is_worth_chunking(hidden.shape[:-1])):
            return UNKNOWN
        self._has_deferred = True
        return self._lazy_product(hidden, weight, bias)

    def _scores(self, queries: Tensor, columns: Tensor) -> Any:
        are_matrices = all(
            type(one) is Tensor and is_dense(one) and one.ndim == 2 for one in (queries, columns)
        )
        if not (self.follows_encoder and self._heads.defers_scores and are_matrices):
            return UNKNOWN
        is_large = min(len(queries), columns.shape[1]) >= _MANY_SCORES * len(columns)
        if not (is_large and queries.is_floating_point() and self._is_worth_chunking(queries.shape[:1])):
            return UNKNOWN
        self._has_deferred_scores = True
        return self._lazy_product(queries, columns.t(), None)

    def _lazy_product(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> LazyLogits:
        self.has_chunked = True
        row = hidden.new_zeros(1, hidden.shape[-1]).requires_grad_(hidden.requires_grad)
        sample = F.linear(row, weight[:1], None if bias is None else bias[:1])
        shared = [self.operand(one, by_row=False) for one in (weight, bias) if one is not None]
        formula = Call(F.linear, Modes.now(hidden.device), [self.operand(hidden, by_row=True), *shared])
        return LazyLogits.of(formula, (*hidden.shape[:-1], len(weight)), sample, self)

    def _cross_entropy(self, logits: Tensor, target: Tensor, options: dict[str, Any]) -> Any:
        """Even for logits that are held whole, this saves the two larger copies that the loss makes."""
        is_of_head = self.products and type(logits) is Tensor and logits.ndim > 1
        if not (is_of_head and self._heads.chunks_loss and self._is_worth_chunking(target.shape)):
            return UNKNOWN
        by_token = logits.movedim(1, -1)
        operand = self.operand(by_token, by_row=True)
        loss = loss_in_chunks(F.cross_entropy, operand, by_token.shape[:-1], self, target, options)
        self.has_chunked |= loss is not UNKNOWN
        return loss

    def _is_worth_chunking(self, rows: Sequence[int]) -> bool:
        is_transformed = torch._C._are_functorch_transforms_active()
        return math.prod(rows) > self._fewest_tokens and not (
            self.is_paused or is_transformed or is_recomputed_later()
        )

    def _copy_what_they_read(self) -> None:
        """Logits that outlive the step must not be computed from the parameters of a later one."""
        copies: dict[int, Tensor] = {}

        def copy_of(operand: Operand) -> Tensor:
            tensor = operand.tensor
            if id(tensor) not in copies:
                copy = card_of(tensor.device).pool.copy_of(tensor) if tensor.is_cuda else None
                copies[id(tensor)] = tensor.detach().clone() if copy is None else copy
            return copies[id(tensor)]

        formulas = [(logits, with_tensors(logits.formula, copy_of)) for logits in list(self._living)]
        for logits, formula in formulas:
            logits.formula, logits.has_outlived_step = formula, True
