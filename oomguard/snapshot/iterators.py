"""An iterator of data cannot be put back, but it shows that it has moved."""

from __future__ import annotations

import gc
import itertools
import operator
import warnings
from collections.abc import Hashable
from contextlib import suppress
from types import FrameType, GeneratorType
from typing import Any

from oomguard.introspection.objects import PLAIN_TYPES

_MAX_WRAPPERS = 4


def is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__") and not hasattr(value, "write")


def position_of(iterator: Any, depth: int = _MAX_WRAPPERS) -> Hashable:
    """It differs once an item is drawn, unless that is a plain value, as in a count of the step's calls."""
    if not is_iterator(iterator) or not depth:
        return None
    held = list(vars(iterator).values()) if hasattr(iterator, "__dict__") else gc.get_referents(iterator)
    held += gc.get_referents(*(one for one in held if type(one) is FrameType))  # Python 3.10's generators.
    held += [one for items in held if type(items) is tuple for one in items if is_iterator(one)]  # `zip`
    inner = tuple(position_of(one, depth - 1) for one in held if is_iterator(one))
    if hasattr(iterator, "__dict__") or isinstance(iterator, GeneratorType):
        return inner, *(one if type(one) in PLAIN_TYPES else id(one) for one in held)
    sources = (one for one in held if isinstance(one, list | tuple) and one)
    if all(type(items[0]) in PLAIN_TYPES for items in sources):
        return inner
    return inner, _place_in_cycle(iterator), operator.length_hint(iterator)


def _place_in_cycle(iterator: Any) -> Hashable:
    """Once its source has run out, only its pickle shows that. From Python 3.14 on, it has none."""
    if isinstance(iterator, itertools.cycle):
        with warnings.catch_warnings(), suppress(TypeError):
            warnings.simplefilter("ignore", DeprecationWarning)
            return operator.length_hint(iterator.__reduce__()[1][0])
    return None
