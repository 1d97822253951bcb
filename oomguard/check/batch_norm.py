"""Notice the BatchNorm layers that a step really runs. One that it never calls is no reason for a caveat."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from oomguard.introspection.model_index import ModelIndex

# From the error that BatchNorm raises on a micro-batch of one.
SINGLE_SAMPLE = "Expected more than 1 value per channel"


class BatchNormWatch:
    """Tells which layers have run since it was built. Each counts its calls, even when compiled."""

    def __init__(self, norms: Sequence[nn.Module]) -> None:
        self._before = {norm: _mark(norm) for norm in norms}

    def have_run(self) -> list[nn.Module]:
        return [norm for norm, before in self._before.items() if _mark(norm) != before]


def describe(norm: nn.Module, model_index: ModelIndex) -> str:
    return (
        f"BatchNorm (the {type(norm).__name__} layer {model_index.path_of(norm)!r}) is in training mode, "
        "and takes its statistics from each micro-batch instead of the whole batch. Put it in eval "
        "mode, or use GroupNorm or LayerNorm."
    )


def counts_its_calls(norm: nn.Module) -> bool:
    counter = norm._buffers.get("num_batches_tracked")
    return (
        norm.training
        and bool(norm.track_running_stats)
        and counter is not None
        and not counter.is_inference()
    )


def _mark(norm: nn.Module) -> tuple[int, int]:
    counter = norm._buffers["num_batches_tracked"]
    assert counter is not None
    return id(counter), counter._version
