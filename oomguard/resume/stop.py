"""Every stop ends here: with a whole checkpoint, or with the name of the last good one."""

from __future__ import annotations

import threading
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import psutil

from oomguard.batches import bytes_of
from oomguard.caveats import Caveat
from oomguard.diagnostics.host_watch import HostWatch
from oomguard.distributed import unwrapped
from oomguard.distributed.control_group import ControlGroup
from oomguard.distributed.ranks import Ranks
from oomguard.distributed.restarts import forget_addresses
from oomguard.engine.core import Core
from oomguard.errors import CannotRecover, Diagnosis, OutOfRemedies, append_line
from oomguard.log import logger
from oomguard.objects import class_names
from oomguard.paging.host_tensors import release_reserve
from oomguard.patching import patched, weakly
from oomguard.resume.keeper import Adapter, Keeper

# Ends a run at a batch boundary before host memory runs out, on all ranks at once.

# A stop waits for the end of the open window, whose batches would run again, for at most so many of them.
_MOST_BATCHES_WAITED = 3

_NO_AGREEMENT = (
    "oomguard: host memory is about to run out, but the ranks did not come to one batch at which to stop, as "
    "when their numbers of batches differ. The run goes on, and may be killed."
)


class HostCheck:
    """One rank's watch on host memory.

    Args:
        limit: The checked `host_limit` option.
        is_eager: Whether the user has asked for a watch, and so for one that stops early. A size does too.
    """

    def __init__(self, adapter: Adapter, limit: int | str, is_eager: bool) -> None:
        self._adapter, self._size = adapter, limit if isinstance(limit, int) else None
        self._is_eager = is_eager or self._size is not None
        self._diagnosis: Diagnosis | None = None  # Why this rank wants to stop.
        self._checking = threading.Lock()
        self._is_on = True
        self._window: object = None
        self._into_window = self._ahead = self._waited = 0  # In batches.

    def stop_alone(self, batch: Any, may_stop: bool) -> OutOfRemedies | None:
        self._check(batch)
        return self._error(self._diagnosis, None) if self._diagnosis and may_stop else None

    def stop_together(
        self, batch: Any, group: ControlGroup, place: object, window: object
    ) -> OutOfRemedies | None:
        self._into_window = self._into_window + 1 if window is not None and window == self._window else 0
        self._window, self._ahead = window, min(max(self._ahead, self._into_window), _MOST_BATCHES_WAITED)
        self._check(batch)
        may_wait = _MOST_BATCHES_WAITED if self._into_window else 0
        if group.count == 1:
            self._waited += self._diagnosis is not None
            return self._error(self._diagnosis, None) if self._diagnosis and self._waited > may_wait else None
        if group.vote.should_stop(self._diagnosis is not None, place, may_wait):
            diagnoses = enumerate(group.share(self._diagnosis))
            return next(self._error(one, rank) for rank, one in diagnoses if one)
        if self._diagnosis is not None and group.vote.has_failed:
            self._diagnosis, self._is_on = None, False
            logger.warning(_NO_AGREEMENT)
        return None

    @cached_property
    def _watch(self) -> HostWatch:
        reserve = None if self._is_eager else self._adapter.bytes_to_save()
        return HostWatch(self._size, unwrapped(self._adapter.model()), reserve)

    def _check(self, batch: Any) -> None:
        # When several threads evaluate, it is enough that one of them checks.
        if self._is_on and self._diagnosis is None and self._checking.acquire(blocking=False):
            try:
                step = self._adapter.step_number()
                self._diagnosis = self._watch.check(
                    step, lambda: bytes_of(batch), self._adapter.loaders, self._ahead
                )
            except (OSError, psutil.Error) as error:
                self._is_on = False
                logger.warning(f"oomguard: host memory cannot be read ({error}), so it is not watched.")
            finally:
                self._checking.release()

    def _error(self, diagnosis: Diagnosis, rank: int | None) -> OutOfRemedies:
        self._diagnosis, self._waited, step = None, 0, self._adapter.step_number()
        who, whose = ("stopped", "") if rank is None else ("every rank stopped", f" on rank {rank}")
        message = f"oomguard: {who} at step {step}, before host memory runs out{whose}: {diagnosis.text}"
        return OutOfRemedies(message, diagnosis)


_NOT_FROM_RANK_ZERO = (
    "A rank other than 0 wrote it, so it lacks what only rank 0 holds, such as a moving average kept there."
)
_NO_FURTHER = (
    "The run has got no further than that checkpoint, so no new one was written. Unless something changes, "
    "a restart will stop here again."
)


class Stops:
    """Leads both causes of a stop to `stop`: the core's for the device, and the watch on host memory.

    Args:
        host_limit: The checked option.
        is_eager: Whether the host watch stops early, as that of `HostMemoryGuard` does.
    """

    def __init__(self, keeper: Keeper, host_limit: int | str | None, is_eager: bool = False) -> None:
        self._keeper = keeper
        self._host = None if host_limit is None else HostCheck(keeper.adapter, host_limit, is_eager)
        self.ranks = Ranks()

    def serve(self, core: Core) -> None:
        core.stopper.on_stop, core.stopper.before_stop = weakly(self._on_stop), weakly(self._before_stop)
        self._keeper.follow(core)
        self.ranks = core.ranks

    def before_training(self, batch: Any, place: object) -> None:
        """Stop all ranks here, if any is short of host memory. `place` is the same on all of them."""
        if self._host is not None:
            self._raise(self._host.stop_together(batch, self._keeper.group, place, self._keeper.window()))

    def before_evaluation(self, batch: Any) -> None:
        """Ranks may evaluate different numbers of batches, so those that also train stop in training."""
        if self._host is not None:
            self._raise(self._host.stop_alone(batch, self._keeper.group.count == 1))

    def _raise(self, error: OutOfRemedies | None) -> None:
        if error is not None:
            self._before_stop()
            self._on_stop(error, None)
            raise error

    def _before_stop(self) -> None:
        keeper = self._keeper
        with suppress(Exception):  # It must not hide why the run stopped, and the last point may do.
            keeper.note(keeper.adapter.position())  # The batch may have failed before it came to the guard.
            keeper.wait_for_the_last_step()

    def _on_stop(self, error: OutOfRemedies, obstacle: str | None) -> None:
        if self._keeper.adapter.has_work_to_keep():
            stop(error, self._keeper, self.ranks, obstacle)


def stop(error: OutOfRemedies, keeper: Keeper, ranks: Ranks, obstacle: str | None) -> None:
    """Write a checkpoint unless there is an `obstacle`, and add the outcome to the error."""
    if obstacle is None:
        release_reserve()
        group = ControlGroup(None) if ranks.is_saving_alone else keeper.group
        try:
            with patched(group, "before_waiting", ranks.meet):
                error.checkpoint, *remarks = _leave_checkpoint(keeper, ranks, group)
        except CannotRecover as refusal:
            obstacle = str(refusal)
        except Exception as failure:  # Whatever went wrong here must not hide why the run stopped.
            obstacle = f"writing it failed ({failure!r})"
        else:
            for line in (f"The last consistent state is saved in {error.checkpoint}", *remarks):
                append_line(error, line)
            return
    append_line(error, f"No checkpoint was written, because {obstacle}.")
    error.checkpoint = next((one.path for one in reversed(keeper.checkpoints())), keeper.resumed_from)
    if error.checkpoint is not None:
        append_line(error, f"The last good checkpoint is {error.checkpoint}")


def _leave_checkpoint(keeper: Keeper, ranks: Ranks, group: ControlGroup) -> list[str]:
    """Return its path, and what else the error should say."""
    adapter, is_alone, directory = keeper.adapter, ranks.is_saving_alone, keeper.directory()
    if is_alone and any("ZeroRedundancyOptimizer" in class_names(one) for one in adapter.optimizers()):
        raise CannotRecover("the optimizer's state is spread over the ranks, and the others are in a step")
    group.together(adapter.prepare_to_write)
    choice = group.together(keeper.choose)
    label = group.share(group.together(partial(keeper.next_label, choice.point.position.tick, True)))[0]
    if group.rank == 0:
        forget_addresses()
    if earlier := group.share(keeper.same_checkpoint(label) if group.rank == 0 else None)[0]:
        return [earlier, _NO_FURTHER]
    parts = group.together(
        lambda: keeper.ask(choice.point) if is_alone else keeper.gather(choice.point, group.rank == 0)
    )
    if keeper.cut_short and adapter.journal is not None:
        reason = f"The run stopped in {keeper.cut_short}, which a resumed run calls again."
        adapter.journal.add(Caveat("resume_unchecked", reason))
    keeper.lineage.run, keeper.lineage.latest = label.run, label.name
    try:
        path, remark = adapter.write(directory, label, keeper.record(choice, parts, True), group)
    except BaseException:
        keeper.lineage.latest = label.after
        raise
    remarks = [
        remark,
        _NOT_FROM_RANK_ZERO if is_alone and ranks.rank != 0 else None,
        keeper.cut_short and f"Going on from it is not known to be exact: {keeper.cut_short} was cut short.",
        choice.caveat and f"Going on from it is not exact: {choice.caveat}",
    ]
    return [path, *filter(None, remarks)]
