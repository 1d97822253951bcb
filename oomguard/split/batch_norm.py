"""BatchNorm in training mode is known to couple the samples, so it spares a step the check."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from oomguard.introspection.model_index import ModelIndex

# From the error that BatchNorm raises on a micro-batch of one.
SINGLE_SAMPLE = "Expected more than 1 value per channel"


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
