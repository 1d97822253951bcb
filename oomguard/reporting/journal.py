"""Count what happens in a run, and tell the user as it does."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from oomguard.caveats import SKIPPED_EVALUATION, SKIPPED_TRAINING, UNCODED, Caveat, Level, Verdict, verdict_of
from oomguard.log import logger
from oomguard.remedies import Plan
from oomguard.reporting.advice import Advice
from oomguard.reporting.failure import Failure
from oomguard.reporting.history import History
from oomguard.units import format_bytes

PAGED_STEP = "a paged step"
PAGING = "paging"  # Among the levels. To the user it is the last level of "offload".
MAX_WARNINGS = 50  # For notes, and for warnings that are not caveats. Every other caveat is logged.
MAX_CAVEATS = 1000  # Of each level.


@dataclass
class Stats:
    """What a guard has seen so far.

    Attributes:
        ooms: Out-of-memory errors caught, including those of probes, which try a larger size again.
        micro_batch_size: The largest micro-batch of the last training batch. None before the first.
        remedies: The remedies of the last training batch, or of the last batch if there was no training.
        skipped_batches: Batches dropped under `on_failure="skip"`.
        exact: Whether the verdict is "exact".
        verdict: "exact", "unchecked" or "inexact": the worst of any training batch, on any rank.
        caveats: The reasons, as short sentences, including notes about evaluation and logged values.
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
    """What is stored of a caveat beside its text."""

    level: Level
    code: str


class Peers(Protocol):
    """The other ranks of a job, which all have one verdict. See `Ranks`."""

    def share(self, caveat: Caveat) -> None: ...

    def shared(self) -> list[Caveat]: ...


class Journal:
    """Counts OOMs, remedies and caveats, derives the verdict, and logs what the user should know."""

    _peers: weakref.ref[Peers] | None = None  # Weak, since a journal may outlive the model that they hold.

    def __init__(self) -> None:
        self.stats = Stats()
        self.prefix = "oomguard: "
        self.history = History()
        self.ooms_by_phase: Counter[str] = Counter()
        self.batches_by_remedy: Counter[str] = Counter()
        self.has_run = False
        self.levels: Mapping[str, int] = {}  # Of the last batch's remedies. Splitting's counts micro-batches.
        self._most_drastic: tuple[int | None, dict[str, int]] | None = None
        self.seconds_lost = 0.0  # In failed attempts and checks.
        self.seconds_slower, self.slowdown_factor = 0.0, 1.0  # Of the steps with a remedy, beside the others.
        self.slowdown = ""  # What offloading was last measured to cost.
        self.advice = Advice()
        self.caveats: dict[str, Recorded] = {}  # By their text, in order.
        self.ended_by: str | None = None  # The name of the error that the last batch or run ended with.
        self.skips_in_a_row = 0
        # Counts the changes that are worth telling other ranks and trackers about.
        self.revision = 0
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
        stats = self.stats
        self.skips_in_a_row, self.ended_by = 0, None
        if not training and stats.micro_batch_size is not None:
            return
        remedies = tuple(name for name in levels if name != PAGING)
        if levels or self._most_drastic is None:
            self._note_drastic(sizes, levels)
        self.levels = levels
        for remedy in remedies:
            self.batches_by_remedy[remedy] += 1
            if remedy not in stats.remedies:
                self.history.mark(step, remedy)
        stats.remedies = remedies
        if training:
            stats.micro_batch_size = sizes[0]
        self.history.add_batch(step, sizes[0], device)

    def take_most_drastic(self) -> tuple[int | None, Mapping[str, int]]:
        """The smallest split and the highest levels since the last call, or else the last batch's levels."""
        found, self._most_drastic = self._most_drastic, None
        return found or (None, self.levels)

    def oom(self, failure: Failure) -> None:
        self.stats.ooms += 1
        self.ooms_by_phase[failure.phase if failure.training else "evaluation"] += 1
        self.history.mark(failure.step, "oom")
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
            "OOMs of this kind are counted, and not logged.",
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
        """The pager has met an OOM, in code that does not run again. A remedy announces itself."""
        self.oom(failure)
        if failure.phase != PAGED_STEP:
            self.warn_once(
                f"{failure.describe()}. Paging tensors to CPU memory, which leaves the result unchanged. "
                "Later OOMs there are counted, and not logged.",
                topic=failure.phase,
            )

    def held_by_traceback(self, size: int, asked: int | None) -> None:
        if size and size >= (asked or 0):
            self.advice.first = (
                f"free the {format_bytes(size)} that the last error's traceback holds, with "
                "`traceback.clear_frames(sys.last_traceback)`"
            )
            self.warn_once(f"to have more room, {self.advice.first}.", topic="traceback")

    def results_moved(self) -> None:
        self.warn_once(
            "memory ran short, so what earlier batches have left (logits, metric states, or gradients) is "
            "kept in CPU memory. They are still CUDA tensors, with the same values."
        )

    def skipped(self, failure: Failure) -> None:
        self.stats.skipped_batches += 1
        self.skips_in_a_row += 1
        self.history.mark(failure.step, "skipped")
        self._record(SKIPPED_TRAINING if failure.training else SKIPPED_EVALUATION)
        self._warn(f'{failure.describe()}. Nothing made it fit, so it is skipped (on_failure="skip").')

    def resumed_inexactly(self, why: str) -> None:
        self._record(
            Caveat("resume_differs", f"Resuming was not exact: {why.partition('. ')[0].removesuffix('.')}.")
        )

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
            f"the step raised an error while its batch ran {how}. If it counts on a fixed batch size, take "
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
        stats.ooms, stats.skipped_batches = (
            max(state["ooms"], self.ooms_by_phase.total()),
            state["skipped_batches"],
        )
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

    def _note_drastic(self, sizes: Sequence[int], levels: Mapping[str, int]) -> None:
        smallest, highest = self._most_drastic or (None, {})
        highest.update({name: max(level, highest.get(name, 0)) for name, level in levels.items()})
        self._most_drastic = min(sizes[0], smallest or sizes[0]) if sizes[1:] else smallest, highest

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
        stats.caveats, stats.caveat_codes = (
            tuple(self.caveats),
            tuple(one.code for one in self.caveats.values()),
        )
        stats.exact = stats.verdict == "exact"

    def _warn(self, message: str) -> None:
        logger.warning(self.prefix + message)
