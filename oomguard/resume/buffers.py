"""These classes keep the values that buffers and metric states have at a restart point.

They run for every batch, and so seldom wait for the device.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from torch import Tensor

from oomguard.backoff import Backoff
from oomguard.diagnostics.recognise import is_oom
from oomguard.host_copies import has_same_values
from oomguard.objects import are_same
from oomguard.snapshot.tensors import SMALL_BYTES
from oomguard.snapshot.values import FlatCopy, OnOOM
from oomguard.tensors import is_dense, is_freed
from oomguard.writes import checksums_by_position, version

_MOST_COPIED_BYTES = 2**20


class Checksums:
    """These show which buffers, of those that are not small, change. Masks and quantized weights never do.

    Attributes:
        quiet: By name, the checksum of each that has not changed from one review to the next.
        changing: The names of those that have.
    """

    def __init__(self) -> None:
        self.quiet: dict[str, Tensor] = {}
        self.changing: set[str] = set()
        self._latest: dict[str, Tensor] = {}
        self._reviews = Backoff(skipped=3)

    def review_if_due(self, names: Sequence[str], tensors: Sequence[Tensor], on_oom: OnOOM) -> bool:
        """Return whether it has made a review, which waits for the device."""
        if not self._reviews.due():
            return False
        pairs = zip(names, tensors, strict=True)
        named = {name: one for name, one in pairs if _size_of(one) > SMALL_BYTES and one.is_contiguous()}
        now = dict(zip(named, checksums_of(named.values(), on_oom), strict=False))
        compared = now.keys() & self._latest
        self.changing |= {name for name in compared if not has_same_values(now[name], self._latest[name])}
        self._latest, self.quiet = now, {name: now[name] for name in compared - self.changing}
        return bool(named)


def _size_of(tensor: Tensor) -> int:
    """Its bytes, or -1 if it is of an unusual kind."""
    is_usual = type(tensor) is Tensor and is_dense(tensor) and not (tensor.is_meta or tensor.is_quantized)
    return tensor.nbytes if is_usual and not is_freed(tensor) else -1


def checksums_of(tensors: Iterable[Tensor], on_oom: OnOOM) -> list[Tensor]:
    """There are none if the device is full, or a library has freed the memory of one."""
    try:
        return list(map(checksums_by_position, tensors))
    except RuntimeError as error:
        if is_oom(error):
            on_oom(error)
        return []


class TensorGroups:
    """This sorts tensors into groups that one kernel can copy, and those that are only referred to.

    Args:
        quiet: By index, the checksums of the tensors that need no copy, since they never change.
        changing: The indices of those that are known to change.
    """

    def __init__(
        self, tensors: Sequence[Tensor], quiet: Mapping[int, Tensor] = {}, changing: Collection[int] = ()
    ) -> None:
        self._references = list(map(weakref.ref, tensors))
        groups: defaultdict[object, dict[int, Tensor]] = defaultdict(dict)
        for index, one in enumerate(tensors):
            is_copied = 0 <= _size_of(one) <= _MOST_COPIED_BYTES and index not in quiet
            groups[(one.dtype, one.device) if is_copied else None][index] = one
        self.large, self.quiet = {index: self._references[index] for index in groups.pop(None, {})}, quiet
        self.changing = [index for index in changing if index in self.large]
        self.small = [(list(group), list(group.values())) for group in groups.values()]

    def are_of(self, tensors: Sequence[Tensor]) -> bool:
        return are_same(tensors, list(map(weakref.ref.__call__, self._references)))

    def large_tensors(self) -> dict[int, Tensor]:
        """By index, those that still exist."""
        return {index: one for index, reference in self.large.items() if (one := reference()) is not None}


class Copies:
    """These are the values that some tensors have now.

    A large tensor is only referred to, since most never change, and is stale once it has been written to.
    """

    def __init__(self, groups: TensorGroups, on_oom: OnOOM) -> None:
        self._groups, large = groups, groups.large_tensors() if groups.large else {}
        self._versions = {index: version(one) for index, one in large.items()}
        self._held = large  # The window may replace one, and then its values are needed.
        # A write through `.data` moves no version.
        sums = checksums_of(map(large.__getitem__, groups.changing), on_oom) if groups.changing else ()
        self._checksums = dict(zip(groups.changing, sums, strict=False))
        # Where the CPU is the device, a copy need not take a batch's room.
        self._copies = [FlatCopy(tensors, tensors[0].is_cpu, on_oom) for _, tensors in groups.small]

    def let_go(self) -> None:
        """Stop keeping the quiet tensors alive."""
        self._held = {index: self._held[index] for index in self._held.keys() - self._groups.quiet.keys()}

    def is_stale(self, has_trained: bool) -> bool:
        """A quiet tensor's checksum is older than this object, so a difference may be too."""
        large, quiet = self._groups.large_tensors(), self._groups.quiet
        if len(large) < len(self._versions):
            return True
        moved = {index for index, one in large.items() if version(one) != self._versions[index]}
        then = self._checksums | {index: quiet[index] for index in quiet if has_trained or index in moved}
        now = checksums_of(map(large.__getitem__, then), lambda _: None)
        # DDP's broadcast moves the version of a buffer that stays as it is.
        return bool(moved - quiet.keys()) or not all(map(has_same_values, now, then.values()))

    def small(self) -> list[tuple[Tensor, Tensor]]:
        """Return each small tensor with its earlier values, which are on the host."""
        groups = zip(self._groups.small, self._copies, strict=True)
        return [pair for (_, tensors), copy in groups for pair in zip(tensors, copy.values(), strict=True)]

    def values(self) -> dict[int, Tensor]:
        """Return them by index: the small ones on the host, and the large ones as they are."""
        found = self._groups.large_tensors()
        for (indices, _), copy in zip(self._groups.small, self._copies, strict=True):
            found.update(zip(indices, copy.values(), strict=True))
        return found
