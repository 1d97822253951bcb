"""The placeholder for an output that could not be joined, and that perhaps nothing reads."""

from __future__ import annotations

from typing import Any, NoReturn

from torch.utils._pytree import tree_leaves

from oomguard.batches.leaves import CannotSplit
from oomguard.batches.tree import leaves, tree_of

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor"
_OTHER_USES = "getitem iter len contains bool int float index array neg abs invert eq ne lt le gt ge"


class _Unusable(CannotSplit, AttributeError):
    """It is an `AttributeError` too, for the frameworks that ask every output whether it has a `to`."""


class Unjoined:
    """Any use of this object raises the reason why the output could not be joined."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __repr__(self) -> str:
        return f"<{vars(self).get('_reason')}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise _Unusable(vars(self).get("_reason", name))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(one for one in tree_leaves((args, kwargs)) if isinstance(one, cls))._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CannotSplit(self._reason)


for _use in (*_OTHER_USES.split(), *_ARITHMETIC.split(), *(f"r{name}" for name in _ARITHMETIC.split())):
    setattr(Unjoined, f"__{_use}__", Unjoined._refuse)


def without_unjoined(value: Any) -> Any:
    """Drop the items and entries that hold a value that could not be joined."""

    def is_joined(item: Any) -> bool:
        return not any(isinstance(leaf, Unjoined) for _, leaf in leaves(tree_of(item)))

    if isinstance(value, dict):
        return {key: item for key, item in value.items() if is_joined(item)}
    return list(filter(is_joined, value)) if isinstance(value, list) else None
