"""Classifies the values that are no containers in a batch or an output, and names them in messages."""

from __future__ import annotations

import datetime
import enum
import numbers
import os
import types
import uuid
from typing import Any

import torch

from oomguard.errors import CannotRecover
from oomguard.introspection.objects import PLAIN_TYPES, is_array, is_instance

# The keys that lead from a batch or an output to one of its fields.
Path = tuple[Any, ...]

_ATOMS = (
    *(str, bytes, numbers.Number, enum.Enum, os.PathLike, datetime.date, datetime.timedelta, uuid.UUID),
    *(type, types.ModuleType, slice, set, frozenset, torch.Size, torch.dtype, torch.device, torch.Generator),
)


class CannotSplit(CannotRecover):
    """A batch cannot be cut, or its outputs cannot be joined. The message names the field and the fix."""


def is_number(value: Any) -> bool:
    if is_array(value):
        return bool(value.ndim == 0)
    return isinstance(value, numbers.Number) or is_instance(value, "numpy", "bool_")


def is_atom(value: object) -> bool:
    """Whether this is a single value, with no samples inside it."""
    if type(value) in PLAIN_TYPES or isinstance(value, _ATOMS):
        return True
    return is_instance(value, "numpy", "generic") or (callable(value) and not hasattr(value, "__getitem__"))


def element_count(array: Any) -> int:
    return int(array.numel() if isinstance(array, torch.Tensor) else array.size)


def field_name(path: Path, root: str = "batch") -> str:
    """The name of a field in messages, such as `labels`, `targets[0].boxes` or `batch[1]`."""
    name = "".join(f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path)
    return name[1:] if name.startswith(".") else root + name


def last_name(path: Path) -> str:
    return path[-1].lower() if path and isinstance(path[-1], str) else ""
