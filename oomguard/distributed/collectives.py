"""A `CollectiveLog` keeps what a step's collectives returned, so that one rank can repeat the step alone.

A healthy step pays two queued copies to the host for each collective. The log waits for the result on the
stream, so a collective with `async_op=True` does not overlap with the kernels after it.
"""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from oomguard.caveats import Caveat
from oomguard.diagnostics.recognise import is_oom
from oomguard.distributed import internals
from oomguard.errors import CannotRecover, RetryBatch
from oomguard.host_copies import QueuedCopy, has_same_values, host_copy
from oomguard.operators import CollectiveListener
from oomguard.patching import patched
from oomguard.split.differences import distance, values_to_compare
from oomguard.tensors import total_bytes
from oomguard.units import format_bytes

MAX_KEPT_BYTES = 512 * 2**20  # For one batch.
CANNOT_SPLIT = (
    "The step contains a collective (SyncBatchNorm, a gathered loss or metric, or DDP's `join`), so this "
    "rank cannot split or skip its batch while the others do not."
)
_WAY_OUT = "Use a smaller batch on every rank, or move the collective out of the step."
_SENT_OTHER_VALUES = Caveat(
    "collective_differs",
    "A repeated step computed other values for a collective than those that the other ranks had been sent.",
    "Chunking does that where it makes new random draws, as for dropout. So does a step that is not "
    "repeatable. Use a smaller batch, or leave the remedy out.",
)
# Chunks sum in another order, as some GPU kernels do, and float32 may have been computed in TF32 or bf16.
_ROUNDING, _ROUNDING_IN_FLOAT64 = 2e-2, 1e-6


def _queued_copy(tensor: Tensor) -> QueuedCopy:
    try:
        return QueuedCopy(tensor)
    except RuntimeError as error:
        if not is_oom(error):  # That may be a refusal to pin more, and pageable memory will do.
            raise
    return QueuedCopy(host_copy(tensor))


class Payload:
    """Copies of the tensors that one collective has sent, or of those that it has received."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = list(map(_queued_copy, tensors))

    def write_to(self, tensors: Sequence[Tensor]) -> None:
        for tensor, copy in zip(tensors, map(QueuedCopy.read, self._copies), strict=True):
            tensor.data.copy_(copy)  # As with a collective, the tensor's version does not move.

    def is_close_to(self, tensors: Sequence[Tensor], is_pickle: bool) -> bool:
        """Whether these hold the same, up to rounding. With `is_pickle`, bytes stand for an object."""
        for tensor, copy in zip(tensors, map(QueuedCopy.read, self._copies), strict=True):
            if has_same_values(tensor, copy):
                continue
            if is_pickle:
                compare = _are_close_objects if tensor.dtype == torch.uint8 else _are_close
            else:
                compare = _are_close_counts if _is_count(tensor) else _are_close
            if not compare(host_copy(tensor), copy):
                return False
        return True

    def has_same_counts_as(self, tensors: Sequence[Tensor]) -> bool:
        pairs = zip(tensors, map(QueuedCopy.read, self._copies), strict=True)
        return all(has_same_values(tensor, copy) for tensor, copy in pairs if _is_count(tensor))


def _is_count(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and tensor.dtype in (torch.int32, torch.int64)


def _are_close_counts(one: Tensor, other: Tensor) -> bool:
    """Rounding can break a tie the other way, and so move a count such as that of the right tokens."""
    return _are_close(float(one), float(other))


def _are_close(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return distance([one], [other]) <= _ROUNDING
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return pickle.dumps(one) == pickle.dumps(other)
    if one.shape != other.shape or not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    allowed = _ROUNDING_IN_FLOAT64 if one.dtype == torch.float64 else _ROUNDING
    ours, theirs = values_to_compare([one, other])
    return distance(ours, theirs) <= allowed


def _are_close_objects(*pickles: Tensor) -> bool:
    """torch pads a pickle with whatever is in memory, and a pickled tensor holds its address."""
    try:
        # Both come from this process.
        (ours, layout), (theirs, other) = (tree_flatten(pickle.loads(bytes(p.tolist()))) for p in pickles)
    except Exception as error:
        if is_oom(error):
            raise
        return False  # It has grown, and is cut off at the length that was announced.
    return layout == other and all(map(_are_close, ours, theirs))


@dataclass
class _Entry:
    """One collective. `received` is None if its result could not be kept."""

    signature: tuple[object, ...]
    sent: Payload | None = None
    received: Payload | None = None


class CollectiveLog(CollectiveListener):
    """The collectives that the step has made for one batch, in their order.

    Each attempt starts at the beginning. What is in the log is answered from there, and the rest goes to
    the other ranks, which have been waiting for it. So they see each collective once.

    Attributes:
        is_needed: The step has come to a collective, so the batch must stay whole.
        is_needed_in_backward: It has come to one in backward, between those that reduce the gradients.
        caveat: Set if the last attempt would have sent other values than an earlier one did.
    """

    is_needed = is_needed_in_backward = False
    caveat: Caveat | None = None
    _is_whole = _may_send_in_backward = True
    _is_recomputing = _is_own = _sizes_may_differ = False
    _forward_thread: int | None = None
    _bytes = 0

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def rewind(self, is_whole: bool, may_send_in_backward: bool) -> None:
        """Begin an attempt. It may not send in backward if it holds back gradients that the others send."""
        if self.is_needed and not is_whole:
            raise CannotRecover(f"{CANNOT_SPLIT} {_WAY_OUT}")
        self._is_whole, self._may_send_in_backward = is_whole, may_send_in_backward
        self.position, self.caveat, self._sizes_may_differ = 0, None, False

    def check_end(self) -> None:
        """Call this when an attempt has run to its end."""
        self._refuse_split()  # Again, since the step may have caught the error.
        if self.position < len(self._entries):
            _refuse("its second run has made fewer collectives than its first")

    @contextmanager
    def forward(self) -> Iterator[None]:
        self._forward_thread = threading.get_ident()
        try:
            yield
        finally:
            self._forward_thread = None

    def own(self) -> patched:
        """Surrounds DDP's own collectives, which the guard has it make only once."""
        return patched(self, "_is_own", True)

    @contextmanager
    def recomputing(self, position: int) -> Iterator[None]:
        before = self.position, self._is_recomputing
        self.position, self._is_recomputing = position, True
        try:
            yield
        finally:
            self.position, self._is_recomputing = before

    def collective(self, operator: Any, arguments: Sequence[Any], launch: Callable[[], Any]) -> Any:
        in_forward = self._forward_thread is not None
        if self._is_own or not internals.comes_from_the_step(self._forward_thread):
            return launch()
        self.is_needed = True
        self.is_needed_in_backward |= not (in_forward or self._is_recomputing)
        self._refuse_split()
        if not (in_forward or self._is_recomputing or self._may_send_in_backward):
            raise RetryBatch("its backward pass has a collective, so the gradients must be sent as they come")
        call = internals.Collective(operator, arguments)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            if self.position < len(self._entries):
                result = self._answer(call, self._entries[self.position])
            elif self._is_recomputing:
                _refuse("a recomputed block has made more collectives than the first time")
            else:
                result = self._send(call, launch)
        self.position += 1
        return result

    def _refuse_split(self) -> None:
        if self.is_needed and not self._is_whole:
            raise RetryBatch("the step has a collective, so the batch must stay whole")

    def _send(self, call: internals.Collective, launch: Callable[[], Any]) -> Any:
        if self._sizes_may_differ and call.is_sized_by_sender:
            _refuse("its second run has other sizes to send than its first announced")
        entry = _Entry(call.signature())
        total = self._bytes + total_bytes((*call.sent, *call.received))
        if call.can_be_kept and total <= MAX_KEPT_BYTES:
            entry.sent = Payload(call.sent)
        launched = internals.collectives_launched()
        try:
            result = launch()
            if entry.sent is not None and call.received:
                internals.wait_for(result)  # The step may overwrite the result as soon as it has waited.
        except Exception as error:
            if is_oom(error) and internals.collectives_launched() != launched:
                _refuse("memory ran out inside that collective, which the other ranks have begun")
            raise
        self._entries.append(entry)
        self._bytes = total
        if entry.sent is not None:
            entry.received = Payload(call.received)
        return result

    def _answer(self, call: internals.Collective, entry: _Entry) -> Any:
        if entry.sent is None or entry.received is None:
            limit = format_bytes(MAX_KEPT_BYTES)
            _refuse(
                f"the result of its `{call.name}` was not kept. The guard keeps {limit} for a batch, and "
                "nothing that is sparse, coalesced or sent from one rank to one other"
            )
        if call.signature() != entry.signature:
            _refuse(f"its second run has made another collective (`{call.name}`), or one of other shapes")
        if not entry.sent.is_close_to(call.sent, is_pickle=internals.is_sending_objects()):
            self.caveat = _SENT_OTHER_VALUES
            self._sizes_may_differ |= not all(tensor.is_floating_point() for tensor in call.sent)
        elif not entry.sent.has_same_counts_as(call.sent):
            self._sizes_may_differ = True  # A count may announce a size, for which close is not enough.
        entry.received.write_to(call.received)
        return call.finished_result()


def _refuse(because: str) -> NoReturn:
    raise CannotRecover(
        f"The step contains a collective, and this rank cannot repeat it alone, because {because}. {_WAY_OUT}"
    )
