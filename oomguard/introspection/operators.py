"""A base for the dispatch modes that watch a user's step."""

from __future__ import annotations

from typing import Any

from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    """Hands each operator to `run`.

    Higher-order operators, such as FlexAttention and `torch.cond`, have no schema or tags, and go to
    `run_higher_order`. A plain dispatch mode would make them raise an error.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = self.run_higher_order if isinstance(op, HigherOrderOperator) else self.run
        return run(op, args, kwargs or {})

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def run_higher_order(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)
