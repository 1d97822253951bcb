"""Every stop ends here: with a whole checkpoint, or with the name of the last good one."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

from oomguard.caveats import Caveat
from oomguard.core import Core
from oomguard.distributed.control_group import ControlGroup
from oomguard.distributed.restarts import forget_addresses
from oomguard.errors import CannotRecover, OutOfRemedies, append_line
from oomguard.introspection.objects import class_names
from oomguard.memory.host_tensors import release_reserve
from oomguard.patching import patched, weakly
from oomguard.ranks import Ranks
from oomguard.resume.host import HostCheck
from oomguard.resume.keeper import Keeper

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
