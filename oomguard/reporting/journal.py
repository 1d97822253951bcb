"""Count what happens in a run, and tell the user as it does."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oomguard.log import logger
from oomguard.reporting.failure import Failure
from oomguard.reporting.history import History

MAX_WARNINGS = 50
MAX_NAMED = 4

UNCHECKED = (
    "the split is exact if the loss is a sum or a mean over independent samples, which the guard could not "
    "check for every term."
)


@dataclass
class Stats:
    """Attributes:
    ooms: Out-of-memory errors caught, those of attempts to grow back included.
    micro_batch_size: The largest part of the last training batch. None before the first.
    remedies: Those that the last training batch ran with, or the last batch if none was trained on.
    skipped_batches: Batches dropped under `on_failure="skip"`.
    exact: False once anything has changed the result.
    """

    ooms: int = 0
    micro_batch_size: int | None = None
    remedies: tuple[str, ...] = ()
    skipped_batches: int = 0
    exact: bool = True


class Journal:
    def __init__(self) -> None:
        self.stats = Stats()
        self.prefix = "oomguard: "
        self.history = History()
        self.ooms_by_phase: Counter[str] = Counter()
        self.batches_by_remedy: Counter[str] = Counter()
        self.seconds_lost = 0.0
        self.smallest_split: int | None = None
        self.inexact: dict[str, None] = {}  # Reasons, in order.
        self.unchecked = False
        self.recounted: list[str] = []
        self.skips_in_a_row = 0
        # Counts the changes that are worth telling other ranks and trackers about.
        self.revision = 0
        self._warned: set[str] = set()

    def batch_done(
        self,
        step: int,
        training: bool,
        sizes: Sequence[int],
        remedies: tuple[str, ...],
        memory: Callable[[], int],
    ) -> None:
        stats = self.stats
        self.skips_in_a_row = 0
        if not training and stats.micro_batch_size is not None:
            return
        for remedy in remedies:
            self.batches_by_remedy[remedy] += 1
            if remedy not in stats.remedies:
                self.history.mark(step, remedy)
        stats.remedies = remedies
        if len(sizes) > 1:
            self.smallest_split = min(sizes[0], self.smallest_split or sizes[0])
        if training:
            stats.micro_batch_size = sizes[0]
        self.history.add_batch(step, sizes[0], memory)

    def oom(self, failure: Failure, seconds: float) -> None:
        self.stats.ooms += 1
        self.ooms_by_phase[failure.phase if failure.training else "evaluation"] += 1
        self.seconds_lost += seconds
        self.history.mark(failure.step, "oom")
        self.revision += 1
        logger.debug(f"{self.prefix}an attempt failed in {failure.phase} at step {failure.step}.")

    def recovered(
        self, failure: Failure, sizes: Sequence[int], blocks: int, bf16: bool, changed: bool, unchecked: bool
    ) -> None:
        how = describe_attempt(sizes, blocks, bf16) if len(sizes) > 1 or blocks or bf16 else "again"
        result = "update" if failure.training else "result"
        verdict = (
            "No sample was lost."
            if changed or unchecked
            else f"The {result} is unchanged and no sample was lost."
        )
        self._warn(f"{failure.describe()}. Running it {how}. {verdict}")

    def update_recovered(self, failure: Failure) -> None:
        self._warn_once(
            "update",
            f"{failure.describe()}. Finished it with some tensors moved aside. The update is unchanged, and "
            "was applied once. Later OOMs of this kind are counted, and not logged.",
        )

    def left_on_host(self, failure: Failure) -> None:
        self.oom(failure, 0.0)
        self._warn_once(
            "transfer",
            f"{failure.describe()}. The batch stays on the host, and the guard moves it part by part. Code "
            "that uses such a batch outside the guard must move what it needs.",
        )

    def outputs_left_on_host(self, names: Sequence[str]) -> None:
        self._warn_once(
            "outputs",
            f"the parts of a batch fit on the device, but their joined {', '.join(names[:MAX_NAMED])} did "
            "not, and is returned on the host.",
        )

    def skipped(self, failure: Failure) -> None:
        self.stats.skipped_batches += 1
        self.skips_in_a_row += 1
        self.history.mark(failure.step, "skipped")
        if failure.training:
            self._mark_inexact("training batches were skipped")
        self._warn(f'{failure.describe()}. Nothing made it fit, so it is skipped (on_failure="skip").')

    def split_changes_result(self, why: str) -> None:
        self._mark_inexact(f"splitting changed the result, because {why}")
        self._warn_once(
            why, f"splitting the batch changes the result, because {why} With strict=True this stops the run."
        )

    def resumed_inexactly(self, why: str) -> None:
        self._mark_inexact(f"resuming was not exact: {why}")

    def split_is_unchecked(self) -> None:
        if not self.unchecked:
            logger.info(f"{self.prefix}{UNCHECKED}")
        self.unchecked = True

    def check_failed(self, error: str) -> None:
        self._warn_once(
            "check",
            "the guard could not check that splitting keeps the result, because the step raised an error on "
            f"a few rows ({error}). A loss that compares samples, or a state that is kept between batches, "
            "would go unnoticed.",
        )

    def counted_twice(self, attributes: Sequence[str]) -> None:
        """Not a warning, since counting attempts may be just what the attribute is for."""
        room = MAX_WARNINGS - len(self.recounted)
        public = [name for name in attributes if "._" not in f".{name}"]  # The others are a library's.
        if new := [name for name in public if name not in self.recounted][:room]:
            self.recounted += new
            logger.info(f"{self.prefix}{describe_recounted(new)}")

    def state_was_lost(self, attribute: str) -> None:
        reason = f"an attempt that was taken back overwrote the state in `{attribute}`"
        self._mark_inexact(reason)
        self._warn_once(reason, f"{reason}, so this batch went on from another. From now on it is kept.")

    def tensors_stayed_written(self, attributes: Sequence[str]) -> None:
        for name in attributes:
            self.doubt(
                f"an attempt that was taken back wrote into `{name}`, which could not be restored. If the "
                "step adds to it, the batch now counts twice there: register it as a buffer."
            )

    def flags_stayed_set(self, flags: Sequence[str]) -> None:
        for flag in flags:
            self.doubt(
                f"an attempt that was taken back changed the model's `{flag}`, which stays so, and a buffer, "
                "which is restored. If the flag says that the buffer is initialised, that is now lost: keep "
                "the flag in a buffer too."
            )

    def bf16_is_on(self) -> None:
        self._mark_inexact("bf16 autocast was turned on")
        self._warn_once("bf16", "bf16 autocast is on for the rest of the run. It changes the numbers.")

    def doubt(self, message: str) -> None:
        self._warn_once(message, message)

    def failed_while_split(self, sizes: Sequence[int]) -> None:
        self._warn(
            f"the step raised an error while its batch ran {describe_attempt(sizes, 0, False)}. If it counts "
            "on a fixed batch size, take the size from the batch instead. If it keeps a state for each row, "
            'take "split" out of `remedies`.'
        )

    def state_dict(self) -> dict[str, Any]:
        stats = self.stats
        return {
            "ooms": stats.ooms,
            "micro_batch_size": stats.micro_batch_size,
            "remedies": list(stats.remedies),
            "skipped_batches": stats.skipped_batches,
            "inexact": list(self.inexact),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        stats = self.stats
        stats.ooms, stats.skipped_batches = state["ooms"], state["skipped_batches"]
        stats.micro_batch_size, stats.remedies = state["micro_batch_size"], tuple(state["remedies"])
        self.inexact = dict.fromkeys(state["inexact"])
        stats.exact = not self.inexact

    def _mark_inexact(self, reason: str) -> None:
        self.stats.exact = False
        if reason not in self.inexact and len(self.inexact) < MAX_WARNINGS:
            self.inexact[reason] = None
            self.revision += 1

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(topic)
            self._warn(message)

    def _warn(self, message: str) -> None:
        logger.warning(self.prefix + message)


def describe_recounted(attributes: Sequence[str]) -> str:
    names = ", ".join(f"`{name}`" for name in attributes)
    return (
        f"the step changes the model's {names}, and an attempt that was taken back has done so too. Keep "
        "counts in a torchmetrics object or a buffer, and outputs as tensors, which the guard restores."
    )


def describe_attempt(sizes: Sequence[int], blocks: int, bf16: bool) -> str:
    """For example "as 2 x 11 + 10 with 3 blocks checkpointed"."""
    groups = (f"{count} x {size}" if count > 1 else str(size) for size, count in Counter(sizes).items())
    words = [f"as {' + '.join(groups)}" if len(sizes) > 1 else "whole"]
    if blocks:
        words.append(f"with activation checkpointing in {blocks} block{'s' * (blocks > 1)}")
    if bf16:
        words.append("in bf16")
    return " ".join(words)
