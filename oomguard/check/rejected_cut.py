"""Cuts that a step rejects, as one that takes its rows in pairs rejects an odd number of them."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from oomguard.check.findings import Findings
from oomguard.check.room import HostMeter, activations_dropped, host_has_room
from oomguard.check.trials import Span, describe_error
from oomguard.context import RunContext
from oomguard.errors import CannotRecover, Restart
from oomguard.introspection.compiled import uncompiled
from oomguard.memory.recognise import is_oom

SINGLE_SAMPLE_IN_BATCH_NORM = "Expected more than 1 value per channel"


class RejectedCuts:
    """For one batch. Tells whether an error in a part comes from the cut, or would have come anyway.

    Attributes:
        whole_has_run: The step is known to run on this whole batch.
    """

    def __init__(self, context: RunContext, findings: Findings) -> None:
        self.whole_has_run = False
        self._context, self._findings = context, findings
        self._suspect: Exception | None = None
        self._is_settled = False
        # By the number of parts. Later batches are spared a cut once this one has run in another way.
        self._for_this_batch: dict[int, Exception] = {}
        self._for_later: dict[int, str] = {}
        self._bad_samples: Exception | None = None

    @property
    def has_suspect(self) -> bool:
        return self._suspect is not None

    @property
    def may_hide_an_error(self) -> bool:
        return bool(self._for_this_batch) and not self.whole_has_run

    def suspect(self, error: Exception) -> bool:
        """A part has raised this in its forward pass. Returns whether `examine` should look into it."""
        if self._is_settled or self._context.ranks.in_lockstep or SINGLE_SAMPLE_IN_BATCH_NORM in str(error):
            return False
        traceback.clear_frames(error.__traceback__)  # They hold the part's activations.
        self._suspect = error
        return True

    def examine(self, spans: Sequence[Span], run: Callable[[Span], None], device: torch.device) -> None:
        """Refuse the cut, or raise the error if it is not the cut's. `run` starts from before the batch."""
        error, self._suspect = self._suspect, None
        assert error is not None
        rows, meter, self._is_settled = spans[-1][1], HostMeter(), True
        with uncompiled(), activations_dropped():
            with meter if device.type == "cpu" else nullcontext():
                raising = {span for span in spans if type(_error_of(run, span)) is type(error)}
            if not raising:
                raise error
            if not self.whole_has_run and host_has_room(meter.peak * len(spans), self._context.options):
                on_whole = _error_of(run, (0, rows))
                if on_whole is not None and not is_oom(on_whole) and type(on_whole) is type(error):
                    raise on_whole
                self.whole_has_run = on_whole is None
        follows_the_samples = bool(_sizes(raising) & _sizes(set(spans) - raising))
        if follows_the_samples and not self.whole_has_run:
            # A bad sample, or a part without targets. Smaller parts would help with neither.
            self._bad_samples = error
            self._for_this_batch |= dict.fromkeys(range(len(spans), rows + 1), error)
        elif follows_the_samples or not self.whole_has_run:
            self._for_this_batch[len(spans)] = error
            if not follows_the_samples:
                self._for_later[len(spans)] = _raised(error)
        else:
            self._findings.refuse((rows, len(spans)), _raised(error))
        self._is_settled = False

    def refused_parts(self, rows: int | None) -> frozenset[int]:
        return frozenset([*self._findings.refused(rows), *self._for_this_batch])

    def confirm(self, rows: int | None) -> None:
        """The batch has run in another way, so its errors were the cuts'."""
        for parts, reason in self._for_later.items():
            self._findings.refuse((rows or 1, parts), reason)

    def raise_own_error(self, whole_was_tried: bool) -> None:
        """When nothing else is left, raise the step's error if that may be all there is to it."""
        errors = self._for_this_batch.values() if self.may_hide_an_error and not whole_was_tried else ()
        if (error := self._bad_samples or next(iter(errors), None)) is not None:
            self._is_settled = True
            raise error

    def explain(self, rows: int | None) -> str | None:
        """Why this batch was not cut in some way, if it was not."""
        own = ((parts, _raised(error)) for parts, error in self._for_this_batch.items())
        for parts, reason in (*self._findings.refused(rows).items(), *own):
            return (
                f"The step cannot run on this batch of {rows} rows in {parts} parts, because {reason}. Pass "
                "`split=` to cut the batch so that each part is a valid batch, or use a smaller batch."
            )
        return None


def _sizes(spans: set[Span]) -> set[int]:
    return {stop - start for start, stop in spans}


def _raised(error: Exception) -> str:
    return f"it raised an error ({describe_error(error)})"


def _error_of(run: Callable[[Span], None], span: Span) -> Exception | None:
    try:
        run(span)
    except (CannotRecover, Restart):
        raise
    except Exception as error:
        return error
    return None
