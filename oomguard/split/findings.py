"""Remember what is known about splitting the batches of one step function.

A check vouches for one `Case`. `Shapes` tells the cases apart, together with the loss and the code that ran.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal
from weakref import WeakSet

import torch
from torch import Tensor, nn

from oomguard.backoff import Backoff
from oomguard.batches import Batch
from oomguard.caveats import Caveat
from oomguard.model_index import ModelIndex
from oomguard.objects import forget_oldest
from oomguard.readback import HostCopy
from oomguard.split.calls import IGNORED_LABEL, first_fields
from oomguard.split.rules import Rules

# The most cases, and refused cuts, that are kept. The oldest is forgotten, and checked again.
_MAX_REMEMBERED = 64
_SAMPLED_POSITIONS = 64  # In each row of a field, where padding is looked for.
SINGLE_SAMPLE = "Expected more than 1 value per channel"  # From BatchNorm's error on a micro-batch of one.

Cut = tuple[int, int]  # The rows of a batch, and the number of its micro-batches.


@dataclass(frozen=True)
class Finding:
    """The result of a check. "differs" makes a split inexact, and "unclear" or "not run" unchecked."""

    result: Literal["agrees", "differs", "unclear", "not run"]  # "not run" leaves an earlier pass standing.
    reason: str = ""  # The end of a sentence, after "because".
    size: str = ""  # The difference that was measured, which takes the place of "{}" in the reason.
    for_any_cut: bool = True  # False if the step may take its rows in groups, which another cut may break up.

    def __str__(self) -> str:
        return self.reason.replace("{}", f" ({self.size})" if self.size else "", 1)


AGREES = Finding("agrees")
ON_ANOTHER_RANK = {
    "differs": Finding("differs", "it does so on another rank."),
    "unclear": Finding("unclear", "that was so on another rank"),
    "not run": Finding("not run", "that was so on another rank"),
}


def repeats() -> Backoff:
    """A check that has passed is repeated at gaps of about 4, 16 and 64 split batches, and then 128."""
    return Backoff(skipped=4, longest_gap=128)


def split_changes_result(because: str) -> Caveat:
    reason, _, advice = because.partition(". ")
    return Caveat(
        "split_differs", f"Splitting the batch changes the result, because {reason.rstrip('.')}.", advice
    )


def split_unchecked(because: str) -> Caveat:
    text = f"The guard could not check that splitting keeps the result, because {because}."
    return Caveat("split_unchecked", text, "It does if the loss is a sum or a mean over independent samples.")


@dataclass
class Case:
    """What holds for one loss, built by one piece of code, on one kind of shape."""

    rules: Rules = field(default_factory=Rules)
    by_cut: dict[Cut | None, Finding] = field(default_factory=dict)  # None stands for any cut.
    was_trained_in: bool = False

    def finding_for(self, cut: Cut) -> Finding | None:
        return self.by_cut.get(cut) or self.by_cut.get(None)

    def has_passed_in_other_cuts(self, cut: Cut) -> bool:
        """Whether the step groups its rows, in pairs say, so that some cuts are exact and others not."""
        passed = {own for own, finding in self.by_cut.items() if finding.result == "agrees"}
        return bool(passed) and not passed & {None, cut}

    def record(self, finding: Finding, cut: Cut) -> None:
        earlier = self.finding_for(cut)
        if earlier is None or earlier.result != "agrees" or finding.result != "not run":
            self.by_cut.pop(cut, None)
            self.by_cut[None if finding.for_any_cut else cut] = finding
            forget_oldest(self.by_cut, _MAX_REMEMBERED)


class Findings:
    """Keeps the cases of one step function, and knows when to repeat their checks.

    Attributes:
        latest: The case of the last split batch, which the next one is presumed to have.
        inexact_reason: Why splitting changes the result, once that is known.
        affects_earlier_batches: It did so for batches that were split before it was found.
        doubt: Why the latest case is unchecked.
        written_file: A file that the step has written, which keeps it from being split at all.
        batch_norms: Those that were seen to run in training mode.
        rows_are_ordered: The position of a row matters, so only cuts that pass are made.
        padded, below_loss: See `Shapes`, and `LossGraph.below`.
    """

    def __init__(self) -> None:
        self.cases: dict[Hashable, Case] = {}
        self.latest: Case | None = None
        self.inexact_reason: str | None = None
        self.affects_earlier_batches = self.rows_are_ordered = False
        self.doubt: str | None = None
        self.written_file: str | None = None
        self.batch_norms: WeakSet[nn.Module] = WeakSet()
        self.padded: frozenset[tuple[int, int]] = frozenset()
        self.below_loss: frozenset[str] = frozenset()
        self.checked_shapes: dict[Hashable, None] = {}
        self.rechecks = Backoff()  # For a value that can be left out, and whose rule has failed.
        self._refused: dict[Cut, str] = {}
        self._repeats = {True: repeats(), False: Backoff(1)}  # By whether the last check has passed.

    def caveat(self) -> Caveat | None:
        if self.inexact_reason is not None:
            return split_changes_result(self.inexact_reason)
        return None if self.doubt is None else split_unchecked(self.doubt)

    def enter(self, key: Hashable, case: Case, cut: Cut) -> None:
        """Make this the case that `caveat` is about."""
        self.cases[key] = self.latest = case
        forget_oldest(self.cases, _MAX_REMEMBERED)
        if (finding := case.finding_for(cut)) is not None:
            self.doubt = None if finding.result == "agrees" else finding.reason

    def note_checked(self, shapes: Shapes) -> None:
        self.checked_shapes[shapes.form] = None
        forget_oldest(self.checked_shapes, _MAX_REMEMBERED)

    def repeat_is_due(self, earlier: Finding) -> bool:
        """Ask once for each split batch. A loss may change, and a check that did not fit may fit now."""
        return self._repeats[earlier.result == "agrees"].due()

    def refuse(self, cut: Cut, reason: str) -> None:
        self._refused[cut] = reason
        forget_oldest(self._refused, _MAX_REMEMBERED)

    def refused(self, rows: int | None) -> dict[int, str]:
        """The numbers of micro-batches that a batch of so many rows is not cut into, with the reasons."""
        return {count: reason for (own, count), reason in self._refused.items() if own == rows}


class BatchNormWatch:
    """Tells which BatchNorm layers have run since it was built. Each counts its calls, even when compiled.

    In training mode such a layer is known to couple the samples, which needs no check. One that keeps no
    running statistics has no count, and is presumed to run.
    """

    def __init__(self, norms: Sequence[nn.Module]) -> None:
        self._before = {norm: _mark(norm) for norm in norms}

    def have_run(self) -> list[nn.Module]:
        return [norm for norm, before in self._before.items() if _mark(norm) != before]


def describe_batch_norm(norm: nn.Module, model_index: ModelIndex) -> str:
    way_out = "Put it in eval mode, or use GroupNorm or LayerNorm."
    if norm.momentum is None:  # Weight averaging's last pass, whose whole purpose is those statistics.
        way_out = "Collect its statistics on a device with room for the whole batch."
    return (
        f"BatchNorm (the {type(norm).__name__} layer {model_index.path_of(norm)!r}) is in training mode, "
        f"and takes its statistics from each micro-batch instead of the whole batch. {way_out}"
    )


def counts_its_calls(norm: nn.Module) -> bool:
    counter = norm._buffers.get("num_batches_tracked")
    is_counting = norm.training and bool(norm.track_running_stats)
    return is_counting and counter is not None and not counter.is_inference()


def _mark(norm: nn.Module) -> tuple[int, int]:
    counter = norm._buffers["num_batches_tracked"]
    assert counter is not None
    return id(counter), counter._version


class Shapes:
    """The kind of shape that a batch has. Build it before a forward pass, so that the two share one wait.

    Without uneven padding, a mean over tokens looks like a mean over rows. Without samples of different
    shapes, a step that pads to its largest looks like one that does not. `padded` has the index and the
    padding value of each field that earlier batches have shown to be padded unevenly.
    """

    def __init__(self, batch: Batch, padded: frozenset[tuple[int, int]]) -> None:
        self._batch, self._padded, self._answers = batch, padded, {}
        for index, tensor in enumerate(first_fields(batch.tensors())):
            markers = [IGNORED_LABEL] * (tensor.dtype is torch.int64) + [0] * (tensor.ndim == 2)
            markers = [marker for marker in markers if (index, marker) not in padded]
            thinned = _thinned(tensor) if markers else tensor
            for marker in markers:
                marks = thinned == marker
                self._answers[index, marker] = HostCopy((marks != marks[0]).any())
        self._ragged = batch.ragged_fields()
        self.form: Hashable = frozenset(self._ragged), bool(batch.loads())  # What shows without a wait.

    def padded(self) -> frozenset[tuple[int, int]]:
        return self._padded | {key for key, answer in self._answers.items() if answer.item()}

    def most_different_rows(self) -> tuple[int, int] | None:
        """The smaller and the larger of the two neighbouring samples that differ most. None if none do."""
        fields = [*self._ragged.values(), *filter(None, [self._batch.loads()])]
        if not fields:
            return None
        sizes = max(fields, key=lambda sizes: max(sizes) - min(sizes))
        first = max(range(len(sizes) - 1), key=lambda row: abs(sizes[row] - sizes[row + 1]))
        return (first, first + 1) if sizes[first] <= sizes[first + 1] else (first + 1, first)


def _thinned(tensor: Tensor) -> Tensor:
    """A view of a few positions in each row, the last among them. This runs when memory is short."""
    count = round(_SAMPLED_POSITIONS ** (1 / max(tensor.ndim - 1, 1)))
    steps = [(size, -(-size // count)) for size in tensor.shape[1:]]
    return tensor[(slice(None), *(slice((size - 1) % step, None, step) for size, step in steps))]
