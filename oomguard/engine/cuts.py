"""Find the cuts that must not be made: the step raises an error on them, or they separate related rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from oomguard.batches import Batch
from oomguard.batches.layout import dimensions_in
from oomguard.diagnostics.recognise import is_oom
from oomguard.engine.context import RunContext
from oomguard.operators import Observer, watching
from oomguard.options import Options
from oomguard.split.calls import Span
from oomguard.split.check import describe_error
from oomguard.split.comparison import Attempter
from oomguard.split.findings import SINGLE_SAMPLE, Cut, Findings
from oomguard.split.join import concatenate
from oomguard.split.observers import HostMeter, activations_dropped, check_indices

ROWS_ARE_ORDERED = (
    "its result depends on the order of the rows, so that a cut would separate rows that belong together "
    "(as where all the chosen answers come before all the rejected ones)"
)


def can_shuffle(context: RunContext, batch: Batch) -> bool:
    """Only plain rows can be joined into a batch again, and FSDP2's ranks could not act on the result."""
    return context.options.split is None and batch.layout is None and not context.ranks.in_lockstep


def is_asked_for(options: Options, cut: Cut) -> bool:
    """Whether `micro_batch_size` alone leads to this cut."""
    (rows, count), largest = cut, options.micro_batch_size
    return largest is not None and count <= -(-rows // largest)


def may_refuse(context: RunContext, cut: Cut) -> bool:
    """The cut that `micro_batch_size` asks for is made anyway, with a caveat. So is any under FSDP2."""
    return not is_asked_for(context.options, cut) and not context.ranks.in_lockstep


def shuffles(batch: Batch, context: RunContext, span: Span) -> Iterator[Any]:
    """Yield these rows as they are, reversed, and rotated. The order matters if both change the result.

    A step that only pairs each sample with some other, by `flip` or `roll`, is unchanged by one of the two.
    """
    rows = list(range(*span))
    for order in (rows, rows[::-1], rows[1:] + rows[:1]):
        yield concatenate(
            [batch.cut(row, row + 1) for row in order], dimensions_in(context.options.batch_dim)
        )


class RejectedCuts:
    """Tells whether an error in a micro-batch of one batch comes from the cut, or would have come anyway."""

    def __init__(self, context: RunContext, findings: Findings, batch: Batch) -> None:
        self._context, self._findings, self._batch = context, findings, batch
        self._whole_has_run = self._has_raised = False
        # The refused numbers of micro-batches. Later batches avoid them once this one has run in another way.
        self._for_this_batch: dict[int, Exception] = {}
        self._for_later: dict[int, str] = {}
        self._bad_samples: Exception | None = None

    @property
    def may_hide_an_error(self) -> bool:
        return bool(self._for_this_batch) and not self._whole_has_run

    def refused(self) -> frozenset[int]:
        """The numbers of micro-batches that this batch must not be cut into."""
        return frozenset([*self._findings.refused(self._batch.rows), *self._for_this_batch])

    def note_that_whole_has_run(self) -> None:
        self._whole_has_run = True

    def suspects(self, error: Exception) -> bool:
        """Whether `examine` should look into this error from a micro-batch's forward pass."""
        return not (self._has_raised or self._context.ranks.in_lockstep or SINGLE_SAMPLE in str(error))

    def examine(
        self,
        error: Exception,
        spans: Sequence[Span],
        call: Callable[[Any, int], Any],
        device: torch.device,
        attempt: Attempter,
    ) -> None:
        """Refuse the cut if it is to blame, or else raise the error. `call` runs the step on some rows."""

        def run(span: Span, *observers: Observer) -> None:
            with watching(check_indices, *observers), activations_dropped():
                call(self._batch.cut(*span), span[1] - span[0])

        rows, meter = spans[-1][1], HostMeter()
        metered = [meter] * (device.type == "cpu")
        raising = {span for span in spans if type(attempt(partial(run, span, *metered))) is type(error)}
        if not raising:
            self._context.journal.failed_while_split([stop - start for start, stop in spans])
            raise error
        if not self._whole_has_run and meter.has_room(self._context.options.host_limit, peaks=len(spans)):
            on_whole = attempt(partial(run, (0, rows)))
            if on_whole is not None and not is_oom(on_whole) and type(on_whole) is type(error):
                raise on_whole
            self._whole_has_run = on_whole is None
        follows_the_samples = bool(_sizes(raising) & _sizes(set(spans) - raising))
        if follows_the_samples and not self._whole_has_run:
            # A bad sample, or a micro-batch without targets. Smaller ones would help with neither.
            self._bad_samples = error
            self._for_this_batch |= dict.fromkeys(range(len(spans), rows + 1), error)
        elif follows_the_samples or not self._whole_has_run:
            self._for_this_batch[len(spans)] = error
            if not follows_the_samples:
                self._for_later[len(spans)] = _raised(error)
        else:
            self._findings.refuse((rows, len(spans)), _raised(error))

    def confirm(self) -> None:
        """The batch has run in another way, so the cuts were to blame for its errors."""
        for count, reason in self._for_later.items():
            self._findings.refuse((self._batch.rows or 1, count), reason)

    def raise_own_error(self, whole_was_tried: bool) -> None:
        """When nothing else is left, raise the step's error if it may have nothing to do with the cut."""
        errors = self._for_this_batch.values() if self.may_hide_an_error and not whole_was_tried else ()
        if (error := self._bad_samples or next(iter(errors), None)) is not None:
            self._has_raised = True
            raise error

    def explain(self) -> str | None:
        """Why this batch was not cut in some way, if it was not."""
        rows = self._batch.rows
        own = ((count, _raised(error)) for count, error in self._for_this_batch.items())
        for count, reason in (*self._findings.refused(rows).items(), *own):
            return (
                f"The step cannot run on this batch of {rows} rows in {count} micro-batches, because "
                f"{reason}. Pass `split=` to cut it into valid batches, or use a smaller batch."
            )
        return None


def _sizes(spans: set[Span]) -> set[int]:
    return {stop - start for start, stop in spans}


def _raised(error: Exception) -> str:
    return f"it raised an error ({describe_error(error)})"
