"""Watch one call of a step for what makes a split inexact: BatchNorm, or a state left for the next call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from oomguard.introspection.model_index import ModelIndex
from oomguard.introspection.operators import OperatorMode, uncompiled
from oomguard.introspection.tensors import nodes_below
from oomguard.rollback.attributes import Attributes

# From the error that BatchNorm raises on a micro-batch of one.
SINGLE_SAMPLE = "Expected more than 1 value per channel"
_RANKING = ("SortBackward", "TopkBackward", "KthvalueBackward")


class BatchNormWatch:
    """Tells which BatchNorm layers have run since it was built. Each counts its calls, even when compiled."""

    def __init__(self, norms: Sequence[nn.Module]) -> None:
        self._before = {norm: _mark(norm) for norm in norms}

    def have_run(self) -> list[nn.Module]:
        return [norm for norm, before in self._before.items() if _mark(norm) != before]


def describe_batch_norm(norm: nn.Module, model_index: ModelIndex) -> str:
    way_out = "Put it in eval mode, or use GroupNorm or LayerNorm."
    if norm.momentum is None:  # Weight averaging's last pass, whose whole purpose is those statistics.
        way_out = "Collect its statistics on a device with room for the whole batch."
    return (
        f"BatchNorm (the {type(norm).__name__} layer {model_index.path_of(norm)!r}) is in training mode, "
        f"and takes its statistics from each micro-batch instead of the whole batch. {way_out}"
    )


def counts_its_calls(norm: nn.Module) -> bool:
    counter = norm._buffers.get("num_batches_tracked")
    is_counting = norm.training and bool(norm.track_running_stats)
    return is_counting and counter is not None and not counter.is_inference()


def _mark(norm: nn.Module) -> tuple[int, int]:
    counter = norm._buffers["num_batches_tracked"]
    assert counter is not None
    return id(counter), counter._version


def ranked_lengths(loss: Tensor) -> set[int]:
    """The lengths of the dimensions along which the values behind this loss were sorted or ranked."""
    lengths = set()
    for node in nodes_below([loss.grad_fn]):
        if type(node).__name__.startswith(_RANKING) and (shape := node._saved_self_sym_sizes):
            lengths.add(shape[(node._saved_dim + 2**63) % 2**64 - 2**63])  # torch gives it without its sign.
    return lengths


class CarriedState(OperatorMode):
    """Finds the attributes in which one call of the step leaves a state that the next call reads.

    Build it after a call on `rows` rows, and make the next while `watching`. A state is both read and
    replaced, whereas a stored output is only replaced, and a cache is only read.
    """

    def __init__(self, attributes: Attributes, rows: int | None) -> None:
        super().__init__()
        self._attributes = attributes
        stored = attributes.stored(rows)
        # Held weakly, since they may be every layer's attention map.
        self.suspects = WeakIdKeyDictionary({tensor: name for name in stored for tensor in stored[name]})
        self._read: set[str] = set()

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = (leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
        self._read.update(filter(None, map(self.suspects.get, operands)))
        return op(*args, **kwargs)

    run_higher_order = run

    @contextmanager
    def watching(self) -> Iterator[None]:
        if not self.suspects:
            yield
            return
        with uncompiled(), self:
            yield

    def found(self, rows: int | None) -> set[str]:
        """The attributes that hold a state. Call after that second call, with its rows."""
        stored = self._attributes.stored(rows)
        return {name for name in self._read & stored.keys() if stored[name][0] not in self.suspects}
