"""These classes tell the collectives in the user's step from those of DDP, FSDP2 and the guard."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from oomguard.distributed.internals import collectives_launched
from oomguard.introspection.operators import OperatorMode

_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
_LOCAL_OPERATORS = ("wait_tensor", "_wrap_tensor_autograd")


class Collectives:
    """This class counts the foreign collectives: those that are launched outside an `own` block."""

    def __init__(self) -> None:
        self.inside_own = False
        self._own = 0

    def foreign(self) -> int:
        return collectives_launched() - self._own

    @contextmanager
    def own(self) -> Iterator[None]:
        if self.inside_own:
            yield
            return
        before, self.inside_own = collectives_launched(), True
        try:
            yield
        finally:
            self.inside_own = False
            self._own += collectives_launched() - before


class BeforeCollectives(OperatorMode):
    """This dispatch mode calls `action` before each foreign collective. It slows every operator down."""

    def __init__(self, collectives: Collectives, action: Callable[[], object]) -> None:
        super().__init__()
        self._collectives, self._action = collectives, action

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_collective = op.namespace in _NAMESPACES and not op.__name__.startswith(_LOCAL_OPERATORS)
        if is_collective and not self._collectives.inside_own:
            self._action()
        return op(*args, **kwargs)
