"""How to avoid the OOMs next time, without what is followed already or would change the result."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from torch import nn
from torch.optim import Optimizer

from oomguard.options import REMEDIES
from oomguard.remedies import remedy_class
from oomguard.remedies.base import SPLIT

# How Transformers, diffusers, timm and MONAI say that a module checkpoints itself.
_CHECKPOINTING_FLAGS = (
    "activation_checkpointing",
    "gradient_checkpointing",
    "grad_checkpointing",
    "use_checkpoint",
)


class Advice:
    """Collects the settings that would have spared this run its OOMs."""

    def __init__(self) -> None:
        self._helps: dict[str, bool] = {}  # By remedy that was needed, whether its advice would help.
        self._splits: Counter[int] = Counter()  # Batches by their micro-batch size.
        self._for_optimizers = ""
        self.first: str | None = None  # If there is such a thing to do, any other advice may be needless.
        self.instead_of_offloading: str | None = None

    def note_remedies(self, remedies: Sequence[str], modules: Iterable[nn.Module]) -> None:
        for name in set(remedies) - self._helps.keys() - {SPLIT}:
            self._helps[name] = name != "checkpointing" or not _checkpoints_itself(modules)

    def note_split(self, sizes: Sequence[int], micro_batch_size: int | None, is_exact: bool) -> None:
        if micro_batch_size is None or len(sizes) > math.ceil(sum(sizes) / micro_batch_size):
            self._splits[sizes[0]] += 1
            self._helps[SPLIT] = is_exact and self._helps.get(SPLIT, True)

    def note_optimizer_oom(self, optimizers: Sequence[Optimizer]) -> None:
        self._for_optimizers = _for_optimizers(optimizers)

    def settings(self, batches_by_remedy: Mapping[str, int], batches: int) -> list[str]:
        """A setting applies to every batch, so it is given only if most of them needed about that much."""
        if self.first is not None:
            return [self.first]
        smallest = min(self._splits, default=0)
        alike = sum(count for size, count in self._splits.items() if size <= 2 * smallest)
        needed = {**batches_by_remedy, SPLIT: alike}
        common = (name for name in REMEDIES if self._helps.get(name) and 2 * needed.get(name, 0) >= batches)
        settings = [remedy_class(name).advice.format(smallest_micro_batch=smallest) for name in common]
        if self.instead_of_offloading is not None:
            settings.insert(0, self.instead_of_offloading)
        if self._for_optimizers and "offload" not in self._helps:
            settings.append(self._for_optimizers)
        return settings


def faster_than_offloading(
    rows: int | None, room: int, forward_bytes: int, weights_fit: bool, optimizers: Sequence[Optimizer]
) -> str | None:
    """`rows` are given if BatchNorm keeps them together, and `optimizers` if their state is on the host."""
    if not weights_fit:
        return "keep the weights in lower precision, or use larger batches, since each one fetches them anew"
    # The backward pass and the gaps between blocks take about half as much again.
    if rows and 2 <= (size := int(rows * room / (1.5 * max(forward_bytes, 1)))) < rows:
        return f"set micro_batch_size={size}, if BatchNorm's statistics may come from that many samples"
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    if any("fused" in group and not group["fused"] for group in groups):
        return "give the optimizer fused=True, which reads its state only once"
    return None


def _checkpoints_itself(modules: Iterable[nn.Module]) -> bool:
    return any(vars(module).get(flag) is True for module in modules for flag in _CHECKPOINTING_FLAGS)


def _for_optimizers(optimizers: Sequence[Optimizer]) -> str:
    """The settings with which these optimizers would need fewer temporaries, if there are any."""
    settings = []
    for group in (group for one in optimizers for group in one.param_groups if not group.get("fused")):
        if "fused" in group:
            settings.append("fused=True")
        chosen = group.get("foreach", False)  # None leaves it to torch, which turns it on for CUDA.
        if chosen or (chosen is None and any(one.is_cuda for one in group["params"])):
            settings.append("foreach=False")
    listed = " or ".join(dict.fromkeys(settings))
    return f"give the optimizer {listed}, for fewer temporaries" if listed else ""
