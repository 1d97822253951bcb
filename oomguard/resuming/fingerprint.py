"""A digest of a batch's contents, to check that a resumed loader yields the same one."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from oomguard.batches.changes import Watch
from oomguard.batches.containers import Branch
from oomguard.batches.copies import arrays_in
from oomguard.batches.tree import snapshot
from oomguard.introspection.objects import PLAIN_TYPES
from oomguard.introspection.tensors import is_dense


class Fetched:
    """A batch as the loader yielded it. Its contents are read only when a run stops."""

    def __init__(self, batch: Any) -> None:
        self._tree = snapshot(batch)
        self._watch = Watch(self._tree)

    def fingerprint(self) -> str | None:
        """None if the batch has been changed in place since, or holds nothing that can be read."""
        if self._watch.changed_field() is not None:
            return None
        digest, read = hashlib.sha256(), False
        for piece in _pieces(self._tree):
            digest.update(piece)
            read = True
        return digest.hexdigest() if read else None


def _pieces(node: Any) -> Iterator[bytes | bytearray]:
    if isinstance(node, Branch):
        for child in node.children:
            yield from _pieces(child)
    elif type(node) in PLAIN_TYPES:
        yield repr(node).encode()
    else:
        for _, array in arrays_in(node):
            if isinstance(array, Tensor):
                yield _tensor_bytes(array)
            elif not array.dtype.hasobject:
                yield array.tobytes()


def _tensor_bytes(tensor: Tensor) -> bytearray:
    """Without asking torch's allocator, which may have just run out."""
    if not is_dense(tensor) or tensor.is_quantized or tensor.is_meta or tensor.numel() == 0:
        return bytearray()
    contents = bytearray(tensor.numel() * tensor.element_size())
    torch.frombuffer(contents, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return contents
