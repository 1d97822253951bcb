"""The batch's own tensors, which may collect gradients too."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor


class Inputs:
    """Attributes:
    need_gradients: Whether any did before the step saw them.
    trained: The leaves among those.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._constant = [tensor for tensor in tensors if not tensor.requires_grad]
        self.need_gradients = len(self._constant) < len(tensors)
        self.trained = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]

    def restore(self) -> None:
        for tensor in self._constant:
            if tensor.requires_grad and tensor.is_leaf:  # For a gradient penalty, say.
                tensor.requires_grad_(False).grad = None
