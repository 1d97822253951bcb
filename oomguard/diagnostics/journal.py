"""The journal counts what happens in a run, derives the verdict, and logs what the user should know.

It also collects what the report needs at the end: the history for the plot, and the settings to advise.
"""

from __future__ import annotations

import math
import time
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from oomguard.caveats import SKIPPED_EVALUATION, SKIPPED_TRAINING, UNCODED, Caveat, Level, Verdict, verdict_of
from oomguard.diagnostics.device import in_use
from oomguard.diagnostics.failure import Failure
from oomguard.diagnostics.figures import figures
from oomguard.log import logger
from oomguard.model_index import CPU
from oomguard.options import REMEDIES
from oomguard.remedies.base import SPLIT, Plan, remedy_class
from oomguard.units import format_bytes

PAGED_STEP = "a paged step"
PAGING = "paging"  # Among the levels. To the user it is the last level of "offload".
MAX_WARNINGS = 50  # For notes, and for warnings that are not caveats. Every other caveat is logged.
MAX_CAVEATS = 1000  # Of each level.
MAX_EVENTS = 1000
MAX_POINTS = 1024  # At this many, every second point is dropped, and points are taken half as often.
_READING_SECONDS = 0.25  # Reading the memory in use for every point would cost quick steps about 1%.
# How Transformers, diffusers, timm and MONAI say that a module checkpoints itself.
_CHECKPOINTING_FLAGS = (
    "activation_checkpointing",
    "gradient_checkpointing",
    "grad_checkpointing",
    "use_checkpoint",
)


@dataclass
class Stats:
    """These are the counts and the verdict of a guard so far.

    Attributes:
        ooms: Out-of-memory errors caught, including those of probes, which try a larger size again.
        micro_batch_size: The largest micro-batch of the last training batch. None before the first.
        remedies: The remedies of the last training batch, or of the last batch if there was no training.
        skipped_batches: Batches dropped under `on_failure="skip"`.
        exact: Whether the verdict is "exact".
        verdict: "exact", "unchecked" or "inexact": the worst of any batch, on any rank.
        caveats: The reasons, as short sentences, including notes, which leave the verdict as it is.
        caveat_codes: The code of each of the `caveats`, for programs.
    """

    ooms: int = 0
    micro_batch_size: int | None = None
    remedies: tuple[str, ...] = ()
    skipped_batches: int = 0
    exact: bool = True
    verdict: Verdict = "exact"
    caveats: tuple[str, ...] = ()
    caveat_codes: tuple[str, ...] = ()


class Recorded(NamedTuple):
    """This is what is stored of a caveat beside its text."""

    level: Level
    code: str


class Peers(Protocol):
    """These are the other ranks of a job, which all share one verdict. See `Ranks`."""

    def share(self, caveat: Caveat) -> None: ...

    def shared(self) -> list[Caveat]: ...


class History:
    """Keeps the latest events of a run, and points from all over it, in bounded space.

    Attributes:
        events: Each is a step and "oom", "skipped", or the name of a remedy that came into use.
        points: Each is a step, the bytes in use after it, and its micro-batch size.
        stride: The batches from one point to the next.
        device, highest: The device of the last reading, and the most bytes that any reading has shown.
    """

    def __init__(self) -> None:
        self.events: deque[tuple[int, str]] = deque(maxlen=MAX_EVENTS)
        self.points: list[tuple[int, int, int]] = []
        self.stride, self.device, self.highest = 1, CPU, 0
        self._memory, self._next_reading = 0, 0.0

    def add_point(self, step: int, micro_batch_size: int, device: torch.device) -> None:
        if (now := time.monotonic()) >= self._next_reading:
            self._memory, self._next_reading = in_use(device), now + _READING_SECONDS
            self.device, self.highest = device, max(self.highest, self._memory)
        self.points.append((step, self._memory, micro_batch_size))
        if len(self.points) >= MAX_POINTS:
            self.points, self.stride = self.points[::2], 2 * self.stride


class Advice:
    """Collects the settings that would have spared this run its OOMs.

    It leaves out those that the run has already, and those that would change the result.
    """

    def __init__(self) -> None:
        self._helps: dict[str, bool] = {}  # For each remedy that was needed, whether its advice would help.
        self._splits: Counter[int] = Counter()  # Batches by their micro-batch size.
        self._for_optimizers: list[str] = []
        self.instead_of_all: str | None = None  # After this, any other advice may be needless.
        self.instead_of_offloading: str | None = None

    def note_remedies(self, remedies: Sequence[str], modules: Iterable[nn.Module]) -> None:
        for name in set(remedies) - self._helps.keys() - {SPLIT}:
            flags = (vars(module).get(flag) is True for module in modules for flag in _CHECKPOINTING_FLAGS)
            self._helps[name] = name != "checkpointing" or not any(flags)

    def note_split(self, sizes: Sequence[int], micro_batch_size: int | None, is_exact: bool) -> None:
        if micro_batch_size is None or len(sizes) > math.ceil(sum(sizes) / micro_batch_size):
            self._splits[sizes[0]] += 1
            self._helps[SPLIT] = is_exact and self._helps.get(SPLIT, True)

    def note_optimizer_oom(self, optimizers: Sequence[Optimizer]) -> None:
        """Find the settings with which these optimizers would need fewer temporaries."""
        self._for_optimizers = settings = []
        for group in (group for one in optimizers for group in one.param_groups if not group.get("fused")):
            if "fused" in group:
                settings.append("fused=True")
            foreach = group.get("foreach", False)  # None leaves it to torch, which turns it on for CUDA.
            if foreach or (foreach is None and any(one.is_cuda for one in group["params"])):
                settings.append("foreach=False")

    def settings(self, batches_by_remedy: Mapping[str, int], batches: int) -> list[str]:
        """A setting applies to every batch, so it is given only if most of them needed about that much."""
        if self.instead_of_all is not None:
            return [self.instead_of_all]
        smallest = min(self._splits, default=0)
        alike = sum(count for size, count in self._splits.items() if size <= 2 * smallest)
        needed = {**batches_by_remedy, SPLIT: alike}
        common = (name for name in REMEDIES if self._helps.get(name) and 2 * needed.get(name, 0) >= batches)
        settings = [remedy_class(name).advice.format(smallest_micro_batch=smallest) for name in common]
        if self.instead_of_offloading is not None:
            settings.insert(0, self.instead_of_offloading)
        if self._for_optimizers and "offload" not in self._helps:
            listed = " or ".join(dict.fromkeys(self._for_optimizers))
            settings.append(f"give the optimizer {listed}, for fewer temporaries")
        return settings


def faster_than_offloading(
    rows: int | None, room: int, forward_bytes: int, weights_fit: bool, optimizers: Sequence[Optimizer]
) -> str | None:
    """Say how an offloaded run could be faster.

    `rows` is given if BatchNorm keeps the batch whole, and `optimizers` if their state is offloaded.
    """
    if not weights_fit:
        return "keep the weights in lower precision, or use larger batches, since each one fetches them anew"
    # The backward pass and the gaps between blocks take about half as much again.
    if rows and 2 <= (size := int(rows * room / (1.5 * max(forward_bytes, 1)))) < rows:
        return f"set micro_batch_size={size}, if BatchNorm's statistics may come from that many samples"
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    if any("fused" in group and not group["fused"] for group in groups):
        return "give the optimizer fused=True, which reads its state only once"
    return None


class Journal:
    """Counts OOMs, remedies and caveats, derives the verdict, and logs what the user should know.

    Attributes:
        batches_run: All finished batches. `batches` leaves out evaluation, if the run also trains.
        last_request: The bytes that the last OOM asked for, if it says.
        levels: Those of the last batch's remedies. That of splitting counts micro-batches.
        seconds_lost: The time in failed attempts and checks.
        seconds_slower, slowdown_factor: What the steps with a remedy take, beside the others.
        slowdown: What offloading was last measured to cost, in words.
        caveats: By their text, in order.
        ended_by: The name of the error that the last batch or run ended with.
        revision: Counts the changes that are worth telling other ranks about.
    """

    _peers: weakref.ref[Peers] | None = None  # Weak, since a journal may outlive the model that they hold.

    def __init__(self) -> None:
        self.stats, self.history, self.advice = Stats(), History(), Advice()
        self.prefix, self.has_run = "oomguard: ", False
        self.batches_run = self.batches = self.skips_in_a_row = self.last_request = self.revision = 0
        self.ooms_by_phase: Counter[str] = Counter()
        self.batches_by_remedy: Counter[str] = Counter()
        self.levels: Mapping[str, int] = {}
        self.seconds_lost = self.seconds_slower = 0.0
        self.slowdown_factor, self.slowdown = 1.0, ""
        self.caveats: dict[str, Recorded] = {}
        self.ended_by: str | None = None
        self._smallest_split: int | None = None
        self._highest_levels: Counter[str] = Counter()
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_peers": None}

    def share_with(self, peers: Peers) -> None:
        self._peers = weakref.ref(peers)

    def announce(self, *caveats: Caveat) -> None:
        """Tell the other ranks of those that are new and bear on the verdict. `add` does that too.

        If this comes before a batch's gradients are sent, no rank ends the batch without knowing.
        """
        for caveat in caveats:
            if caveat.level != "note" and self._is_new(caveat) and (peers := self._peers and self._peers()):
                peers.share(caveat)

    def catch_up(self) -> None:
        """Take in the other ranks' caveats. They have warned of them, so this rank does not."""
        if (peers := self._peers and self._peers()) and (news := peers.shared()):
            self.caveats = self.caveats | {one.text: Recorded(one.level, one.code) for one in news}
            self._update_verdict()

    def batch_done(
        self, step: int, training: bool, sizes: Sequence[int], levels: Mapping[str, int], device: torch.device
    ) -> None:
        """This runs for every batch, so without remedies it only counts."""
        stats = self.stats
        self.batches_run += 1
        self.skips_in_a_row, self.ended_by = 0, None
        if training:
            stats.micro_batch_size = sizes[0]
        elif stats.micro_batch_size is not None:
            return
        if levels or stats.remedies:
            self._note_remedies(step, sizes, levels)
        if self.batches % self.history.stride == 0:
            self.history.add_point(step, sizes[0], device)
        self.batches += 1

    def _note_remedies(self, step: int, sizes: Sequence[int], levels: Mapping[str, int]) -> None:
        remedies = tuple(name for name in levels if name != PAGING)
        self.batches_by_remedy.update(remedies)
        self.history.events.extend((step, name) for name in remedies if name not in self.stats.remedies)
        self.stats.remedies, self.levels = remedies, levels
        self._highest_levels |= Counter(levels)
        if len(sizes) > 1:
            self._smallest_split = min(sizes[0], self._smallest_split or sizes[0])

    def take_most_drastic(self) -> tuple[int | None, Mapping[str, int]]:
        """Return the smallest split and the highest levels since the last call, or else the last levels."""
        found = self._smallest_split, self._highest_levels or self.levels
        self._smallest_split, self._highest_levels = None, Counter()
        return found

    def oom(self, failure: Failure) -> None:
        self.stats.ooms += 1
        self.last_request = figures(failure.error).asked or 0
        self.ooms_by_phase[failure.phase if failure.training else "evaluation"] += 1
        self.history.events.append((failure.step, "oom"))
        self.revision += 1
        logger.debug(f"{self.prefix}an attempt failed in {failure.phase} at step {failure.step}.")

    def recovered(self, failure: Failure, plan: Plan, caveats: Sequence[Caveat]) -> None:
        """Log a recovery. `caveats` are this batch's, which are passed to `add` afterwards."""
        how = plan.describe() if plan.remedies else "again"
        result = "update" if failure.training else "result"
        unchanged = f"The {result} is unchanged and no sample was lost."
        outcome = "No sample was lost." if caveats or self.caveats else unchanged
        self._warn(f"{failure.describe()}. Running it {how}. {outcome}")

    def update_recovered(self, failure: Failure) -> None:
        outcome = "was applied once" if self.caveats else "is unchanged, and was applied once"
        self.warn_once(
            f"{failure.describe()}. Finished it with some tensors offloaded. The update {outcome}. Later "
            "OOMs in this phase are counted but not logged.",
            topic="update",
        )

    def add(self, *caveats: Caveat) -> None:
        """Count these towards the verdict, and warn of each that is new."""
        for caveat in caveats:
            if not self._record(caveat):
                continue
            notes = self._count("note")
            if caveat.level != "note" or notes <= MAX_WARNINGS:
                self._warn(str(caveat))
            elif notes == MAX_WARNINGS + 1:
                self._warn("further notes on outputs and logged values are only listed in `stats.caveats`.")

    def left_on_host(self, failure: Failure) -> None:
        self.oom(failure)
        self.warn_once(
            f"{failure.describe()}. The batch stays on the host, and the guard moves one micro-batch at a "
            "time. Code that uses such a batch outside the guard must move what it needs.",
            topic="transfer",
        )

    def paged(self, failure: Failure) -> None:
        """Count an OOM that the pager has caught. Paging as a remedy is logged by `recovered`."""
        self.oom(failure)
        if failure.phase != PAGED_STEP:
            self.warn_once(
                f"{failure.describe()}. Paging tensors to CPU memory, which leaves the result unchanged. "
                "Later OOMs there are counted but not logged.",
                topic=failure.phase,
            )

    def held_by_traceback(self, size: int, asked: int | None) -> None:
        if size and size >= (asked or 0):
            self.advice.instead_of_all = advice = (
                f"free the {format_bytes(size)} that the last error's traceback holds, with "
                "`traceback.clear_frames(sys.last_traceback)`"
            )
            self.warn_once(f"to have more room, {advice}.", topic="traceback")

    def results_moved(self) -> None:
        self.warn_once(
            "GPU memory ran short, so the logits, metric states or gradients of earlier batches are now kept "
            "in CPU memory. They are still CUDA tensors, with the same values."
        )

    def skipped(self, failure: Failure) -> None:
        self.stats.skipped_batches += 1
        self.skips_in_a_row += 1
        self.history.events.append((failure.step, "skipped"))
        self._record(SKIPPED_TRAINING if failure.training else SKIPPED_EVALUATION)
        self._warn(f'{failure.describe()}. Nothing made it fit, so it is skipped (on_failure="skip").')

    def resumed_inexactly(self, why: str) -> None:
        reason = why.partition(". ")[0].removesuffix(".")
        self._record(Caveat("resume_differs", f"Resuming was not exact: {reason}."))

    def died(self, error: BaseException) -> None:
        """Until a later batch succeeds, the report says that the run did not finish."""
        self.ended_by = type(error).__name__

    def warn_once(self, message: str, topic: str | None = None) -> None:
        """Warn of something that does not change the result, once for each topic."""
        if (topic or message) not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(topic or message)
            self._warn(message)

    def still_working(self, step: int, seconds: float, doing: str) -> None:
        logger.info(f"{self.prefix}still at step {step} after {seconds:.0f} s, and {doing}.")

    def failed_while_split(self, sizes: Sequence[int]) -> None:
        how = Plan(tuple(sizes)).describe()
        self._warn(
            f"the step raised an error while its batch ran {how}. If it assumes a fixed batch size, take "
            "the size from the batch instead. If its rows belong together, as in pairs, pass `split=`. If it "
            'keeps a state for each row, take "split" out of `remedies`.'
        )

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        stats = self.stats
        return {
            "ooms": stats.ooms,
            "micro_batch_size": stats.micro_batch_size,
            "remedies": list(stats.remedies),
            "skipped_batches": stats.skipped_batches,
            "caveats": [{"text": text, **recorded._asdict()} for text, recorded in self.caveats.items()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stats = self.stats
        # Lightning's Tuner loads a state from before the OOMs of its own trials.
        stats.ooms = max(state["ooms"], self.ooms_by_phase.total())
        stats.skipped_batches = state["skipped_batches"]
        stats.micro_batch_size, stats.remedies = state["micro_batch_size"], tuple(state["remedies"])
        self.caveats = {
            one["text"]: Recorded(one["level"], one.get("code", UNCODED)) for one in state["caveats"]
        }
        self._update_verdict()

    def take_over(self, copies: Sequence[Journal]) -> None:
        """Add what workers saw, who each began with a copy of this journal.

        Counts and caveats are those of all. The rest is that of the worker with the most OOMs.
        """
        stats, main = self.stats, max(copies, key=lambda copy: copy.stats.ooms)
        phases = sum((copy.ooms_by_phase - self.ooms_by_phase for copy in copies), self.ooms_by_phase)
        stats.ooms += sum(copy.stats.ooms - stats.ooms for copy in copies)
        stats.skipped_batches += sum(copy.stats.skipped_batches - stats.skipped_batches for copy in copies)
        stats.micro_batch_size, stats.remedies = main.stats.micro_batch_size, main.stats.remedies
        vars(self).update(vars(main), stats=stats, prefix=self.prefix, ooms_by_phase=phases)
        self.caveats = {text: recorded for copy in copies for text, recorded in copy.caveats.items()}
        self._update_verdict()

    def _record(self, caveat: Caveat) -> bool:
        """Store a caveat, and return whether it is new."""
        if not self._is_new(caveat):
            return False
        self.announce(caveat)
        self.caveats[caveat.text] = Recorded(caveat.level, caveat.code)
        self.revision += 1
        self._update_verdict()
        return True

    def _is_new(self, caveat: Caveat) -> bool:
        return caveat.text not in self.caveats and self._count(caveat.level) < MAX_CAVEATS

    def _count(self, level: Level) -> int:
        return sum(one.level == level for one in self.caveats.values())

    def _update_verdict(self) -> None:
        stats = self.stats
        stats.verdict = verdict_of(one.level for one in self.caveats.values())
        stats.caveats = tuple(self.caveats)
        stats.caveat_codes = tuple(one.code for one in self.caveats.values())
        stats.exact = stats.verdict == "exact"

    def _warn(self, message: str) -> None:
        logger.warning(self.prefix + message)
