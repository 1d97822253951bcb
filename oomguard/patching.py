"""Replace an attribute of one object for a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

_ABSENT = object()


@contextmanager
def patched(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Shadow `owner.name` on this instance alone, and leave its `__dict__` as it was found."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = replacement
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before
