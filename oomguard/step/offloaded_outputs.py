"""Keep the outputs of a batch's parts on the host, where the device has no room to collect and join them."""

from __future__ import annotations

from typing import Any

import torch

from oomguard.batches import tensors, to_device
from oomguard.batches.leaves import Path, field_name
from oomguard.batches.tree import build, leaves, snapshot
from oomguard.memory.recognise import is_oom


class OffloadedOutputs:
    """Moves each part's output to the host, and remembers where its fields were."""

    def __init__(self) -> None:
        self._devices: dict[Path, torch.device] = {}

    def offload(self, output: Any) -> Any:
        for path, leaf in leaves(snapshot(output)):
            if (tensor := next(tensors(leaf), None)) is not None:
                self._devices[path] = tensor.device
                self._devices.setdefault(_without_positions(path), tensor.device)
        return to_device(output, "cpu")

    def bring_back(self, joined: Any) -> tuple[Any, list[str]]:
        """Put each field where the parts had it, the smallest first. Also names those that do not fit."""
        tree = snapshot(joined)
        placed, left_on_host = {}, []
        for path, leaf in sorted(leaves(tree), key=lambda field: bytes_of(field[1])):
            device = self._devices.get(path) or self._devices.get(_without_positions(path))
            try:
                placed[id(leaf)] = leaf if device is None else to_device(leaf, device)
            except RuntimeError as error:
                if not is_oom(error):
                    raise
                left_on_host.append(field_name(path, root="output"))
        return build(tree, lambda leaf: placed.get(id(leaf), leaf)), left_on_host


def bytes_of(output: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors(output))


def _without_positions(path: Path) -> Path:
    """Joining chains lists of samples, so the joined list has positions that no part's had."""
    return tuple(... if isinstance(key, int) else key for key in path)
