"""Decide which remedies each attempt gets, and learn from how it went."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from oomguard.caveats import Caveat
from oomguard.diagnostics.device import allocation_retries, known_room
from oomguard.model_index import CPU
from oomguard.options import REMEDIES
from oomguard.remedies.base import OFFLOAD, SPLIT, Plan, RemedyScope, levels_in_force, remedy_class
from oomguard.remedies.ladder import (
    FIRST_GAP,
    PAGED,
    WIDEST_GAP,
    Bounds,
    Ladder,
    MicroBatchSize,
    Rung,
    Search,
    even_sizes,
    ladder_for,
    with_paging,
)

# Use CUDA's allocator statistics to choose sizes. Nothing here waits for the GPU or resets a figure.

WINDOW = 16  # Batches between two looks at the allocator's statistics, which are slow to gather.
THRASHING_WINDOWS = 2
MOST_SHRINKS = 2  # If these did not end the retries, the micro-batch size is not their cause.
MOST_SKIPPED_PROBES = 8  # A probe may fit with no more free memory, since fragmentation changes too.
MORE_ROOM = 1.02


class CudaHints:
    """Tells when a probe is pointless, and when the allocator keeps emptying its cache to get by."""

    def __init__(self) -> None:
        self._batches = self._bad_windows = self._shrinks = self._skipped = 0
        self._retries: int | None = None
        self._room: int | None = None

    def note_failure(self, *, was_probe: bool) -> None:
        self._retries = None  # A failed allocation counts as a retry too.
        if not was_probe:
            self._room = None

    def probe_is_pointless(self, device: torch.device) -> bool:
        """Whether there is no more room than at the last probe."""
        room = known_room(device) or 0
        if self._room is not None and room <= self._room * MORE_ROOM and self._skipped < MOST_SKIPPED_PROBES:
            self._skipped += 1
            return True
        self._room, self._skipped = room, 0
        return False

    def thrashes(self, device: torch.device) -> bool:
        """Call after each batch that fitted. True when smaller micro-batches are called for."""
        self._batches += 1
        if self._batches % WINDOW:
            return False
        before, self._retries = self._retries, allocation_retries(device)
        if before is None:
            return False
        if self._retries - before < WINDOW // 2:
            self._bad_windows = self._shrinks = 0
            return False
        self._bad_windows += 1
        if self._bad_windows < THRASHING_WINDOWS or self._shrinks == MOST_SHRINKS:
            return False
        self._bad_windows, self._shrinks, self._room = 0, self._shrinks + 1, known_room(device)
        return True


class BatchSize(NamedTuple):
    """The samples of a batch (None if it cannot be cut), and the elements of its tensors."""

    rows: int | None
    elements: int
    loads: tuple[int, ...] = ()  # The tokens and patches of each sample, if those differ.

    def weigh(self, samples: int) -> float:
        """How many average samples the heaviest run of so many neighbouring samples amounts to."""
        if not self.loads:
            return samples
        totals = list(accumulate(self.loads, initial=0))
        return (
            max(b - a for a, b in zip(totals, totals[samples:], strict=False)) * len(self.loads) / totals[-1]
        )

    @property
    def width(self) -> int:
        """The elements of one sample."""
        return max(self.elements // (self.rows or 1), 1)


class SplitLimits(NamedTuple):
    """What is known about splitting one batch."""

    is_exact: bool = True  # False once splitting has a caveat. It then comes after the exact remedies.
    is_forbidden: bool = False  # `strict` stops for that caveat, so splitting comes last.
    smallest: int = 1  # The fewest samples that a micro-batch may have.
    refused: frozenset[int] = frozenset()  # The numbers of micro-batches that the step cannot take.


class Request(NamedTuple):
    """A batch to plan for. `split_limits` is a function, so that a batch that fits whole skips the work."""

    size: BatchSize
    device: torch.device = CPU
    split_limits: Callable[[], SplitLimits] = SplitLimits


@dataclass
class _FailingBatch:
    """A batch that has failed and is not yet done. `kept_on` names the remedies that would stay on."""

    search_before: Search
    failures: int = 0
    kept_on: tuple[str, ...] = ()


class Planner:
    """Plans each attempt of one kind of batch: training has one planner, and evaluation another."""

    def __init__(self, scope: RemedyScope) -> None:
        self._options, self._can_page = scope.options, scope.can_page
        usable = (name for name in REMEDIES if scope.training or remedy_class(name).helps_evaluation)
        self._remedies = {name: remedy_class(name)(scope) for name in usable}
        self._allowed = [name for name in self._options.remedies if name in self._remedies]
        self._search = Search(self._options.grow)
        # Under FSDP2 all ranks must decide alike, so none reads its memory statistics.
        self._hints = None if scope.is_sharded else CudaHints()
        self._failing: dict[BatchSize, _FailingBatch] = {}
        self._kept_on: tuple[str, ...] = ()  # The remedies that have come on for good.
        self._dropped: dict[str, str] = {}  # With the reason for each.
        self._smallest_use_split_only = False

    @property
    def has_failed(self) -> bool:
        return bool(self._search.bounds.fails)

    def plan(self, request: Request) -> Plan:
        size, failing = request.size, self._failing.get(request.size)
        names = self._kept_on if failing is None else (*self._kept_on, *failing.kept_on)
        # A resumed run may have moved to a device on which one of them cannot be used.
        kept_on = tuple((name, 1) for name in names if self.obstacle(name, request) is None) if names else ()
        if failing is None and not self._search.bounds.fails:
            return _plan(size.rows or 1, self._fewest_micro_batches(request), kept_on, self._search.growing)
        order = self._order(request)
        ladder = self._ladder(request, order)
        if failing is None:
            index, is_probe = self._search.first_choice(ladder, size.width)
        else:
            index, is_probe = self._search.next_choice(ladder, size.width, failing.failures), False
        rung = ladder[index]
        if (is_paged := rung.depth >= PAGED) and not self._can_page(request.device, True):
            return self.plan(request)  # Now that this is known, the ladder has no such rung.
        is_split_only = self._smallest_use_split_only and rung is ladder[-1] and rung.remedy == SPLIT
        levels = () if is_split_only else self._levels_at(rung, order, request)
        return _plan(size.rows or 1, rung.micro_batches, levels + kept_on, is_probe, is_paged)

    def plan_paged(self, request: Request) -> Plan | None:
        """For a batch whose weights do not fit, so that no other plan is worth a try. None without paging."""
        if not (self._pages(request) and self._can_page(request.device, True)):
            return None
        *_, last = (rung for rung in self._ladder(request, self._order(request)) if rung.depth < PAGED)
        self._search.failed(MicroBatchSize(last.size, request.size.width, last.depth))
        return self.plan(request)

    def fitted_only_with_pager(self, request: Request, plan: Plan) -> None:
        """The attempt has got through only because the pager stood by."""
        self._search.failed(self._size_of(request, plan))

    def succeeded(self, request: Request, plan: Plan) -> Plan:
        """Learn from an attempt that fitted, and return the plan as it really ran."""
        self._failing.pop(request.size, None)
        fitted = self._size_of(request, plan)
        extra_passes = len(plan.sizes) - self._fewest_micro_batches(request) + (fitted.depth > 0)
        self._search.fitted(fitted, extra_passes)
        for name in plan.levels:
            if self._remedies[name].stays_on and name not in self._kept_on:
                self._kept_on += (name,)
                if self._options.grow:  # What failed without it may fit now.
                    self._search.start_over(remember=Bounds())
        if self._hints is not None and request.device.type == "cuda":
            self._follow_hints(self._hints, request, plan)
        idle = (
            frozenset(name for name in plan.levels if self._remedies[name].was_idle) if plan.levels else None
        )
        return replace(plan, idle=idle) if idle else plan

    def failed(self, request: Request, plan: Plan) -> Plan | None:
        """Learn from a failed attempt, and return the next plan. None if there is nothing else to try."""
        failing = self._failing.setdefault(request.size, _FailingBatch(copy(self._search)))
        failing.failures += 1
        if self._hints is not None:
            self._hints.note_failure(was_probe=plan.is_probe)
        if (name := self._next_to_keep_on(request, plan)) is not None:
            failing.kept_on += (name,)  # The rung is not marked as failed, and so gets another attempt.
            return self.plan(request)
        self._search.failed(self._size_of(request, plan))
        following = self.plan(request)
        return None if following.is_same_as(plan) else following

    def forget_failures(self, size: BatchSize) -> None:
        """Forget what was learned from this batch's failures."""
        if failing := self._failing.pop(size, None):
            self._search = failing.search_before

    def toggle_split_only(self, request: Request) -> bool:
        """Turn the other remedies off or on for the smallest micro-batches, where they may cost memory.

        Returns False if that makes no difference to the plan.
        """
        last = self._ladder(request, self._order(request))[-1]
        can_help = last.remedy == SPLIT and last.depth % PAGED > 0
        self._smallest_use_split_only ^= can_help
        return can_help

    def drop(self, name: str, reason: str) -> None:
        """Do without this remedy for the rest of the run."""
        self._dropped[name] = reason

    def model_has_changed(self) -> None:
        for remedy in self._remedies.values():
            remedy.model_has_changed()

    def around_attempt(self, levels: Mapping[str, int]) -> AbstractContextManager[None]:
        on = levels_in_force(levels).items()
        return _nested(self._remedies[name].around_attempt(level) for name, level in on)

    def around_forward(self, levels: Mapping[str, int], device: torch.device) -> AbstractContextManager[None]:
        on = levels_in_force(levels).items()
        return _nested(self._remedies[name].around_forward(level, device) for name, level in on)

    def aids_for_a_check(self, request: Request) -> list[dict[str, int]]:
        """Levels with which the split check can fit: a quick set, and then all that exact remedies can do.

        It may use the remedies that are not allowed too.
        """
        exact = (name for name, remedy in self._remedies.items() if name != SPLIT and remedy.caveat is None)
        highest = {name: levels for name in exact if (levels := self._levels(name, request))}
        quick = {name: self._remedies[name].stages()[0] for name in list(highest)[:1]}
        # A level that replaces another remedy can need more memory than the one below it.
        together = {
            name: level - bool(self._remedies[name].replaces(level)) for name, level in highest.items()
        }
        return [
            levels
            for levels, before in ((quick, {}), (together, quick), (highest, together))
            if levels != before
        ]

    def untried(self, request: Request, only_exact: bool = False) -> list[str]:
        """Sentences on the remedies that were not allowed, or could not be used."""
        sentences = []
        for name, remedy in self._remedies.items():
            obstacle = self.obstacle(name, request)
            if name not in self._allowed and obstacle is None and not (only_exact and remedy.caveat):
                sentences.append(f'Add "{name}" to `remedies`: {remedy.offer}.')
            elif name in self._allowed and obstacle is not None:
                sentences.append(f'"{name}" could not be used: {obstacle}.')
        if self._options.min_micro_batch_size > request.split_limits().smallest:
            sentences.append(f"Lower min_micro_batch_size, which is {self._options.min_micro_batch_size}.")
        return sentences

    def found_caveats(self, plan: Plan) -> list[Caveat]:
        return list(filter(None, (self._remedies[name].found_caveat() for name in plan.levels)))

    def shortfalls(self) -> list[str]:
        return list(filter(None, (remedy.shortfall() for remedy in self._remedies.values())))

    def goes_past(self, name: str, plan: Plan) -> bool:
        """Whether the plan uses a remedy that the user has listed after this one."""
        listed = list(self._options.remedies)
        return (
            name in listed
            and not plan.is_paged
            and not set(plan.remedies).isdisjoint(listed[listed.index(name) + 1 :])
        )

    def state_dict(self) -> dict[str, Any]:
        bounds = self._search.bounds
        kept_on = {name: name in self._kept_on for name, remedy in self._remedies.items() if remedy.stays_on}
        return {**kept_on, "fits": [*map(list, bounds.fits)], "fails": [*map(list, bounds.fails)]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        bounds = Bounds(tuple(MicroBatchSize(*entry) for entry in state["fits"]))
        for failure in (MicroBatchSize(*entry) for entry in state["fails"]):
            bounds = (bounds.allowing(failure, fitted=False) or bounds).with_failure(failure)
        # This may be a larger device, so the first probe comes early.
        self._search = Search(self._options.grow, bounds, waited=FIRST_GAP // 2)
        self._kept_on = tuple(name for name in self._allowed if state.get(name))
        self._failing.clear()

    def obstacle(self, name: str, request: Request) -> str | None:
        """Why this remedy cannot be used, as the end of a sentence."""
        return self._dropped.get(name) or self._remedies[name].obstacle(request.device)

    def _levels(self, name: str, request: Request) -> int:
        """How many rungs a remedy adds to the ladder. One that stays on adds none."""
        remedy = self._remedies[name]
        return 0 if remedy.stays_on or self.obstacle(name, request) else remedy.levels()

    def _order(self, request: Request) -> list[str]:
        """The allowed remedies: those that keep the result exact as listed, then the others."""
        limits = request.split_limits()
        return sorted(self._allowed, key=lambda name: self._priority(name, limits))

    def _priority(self, name: str, limits: SplitLimits) -> int:
        if name == SPLIT:
            return 0 if limits.is_exact else 2 if limits.is_forbidden else 1
        return int(self._remedies[name].caveat is not None)

    def _pages(self, request: Request) -> bool:
        return self._can_page(request.device, False)

    def _beside_paging(self, order: list[str]) -> list[str]:
        others = (name for name in order if name != OFFLOAD)
        return sorted(others, key=lambda name: not self._remedies[name].helps_paging)

    def _rungs(self, request: Request, order: list[str]) -> Ladder:
        options, limits = self._options, request.split_limits()
        smallest = max(limits.smallest, options.min_micro_batch_size)
        stages = tuple(
            (n, tuple(self._remedies[n].stages()) if self._levels(n, request) else ()) for n in order
        )
        return ladder_for(request.size.rows or 1, smallest, options.micro_batch_size, limits.refused, stages)

    def _ladder(self, request: Request, order: list[str]) -> Ladder:
        size = request.size
        if self._pages(request):
            exact = [name for name in order if not self._priority(name, request.split_limits())]
            beside = self._beside_paging(order)
            least = sum(self._levels(name, request) for name in beside if self._remedies[name].helps_paging)
            ladder = with_paging(self._rungs(request, exact), self._rungs(request, beside), least)
        else:
            ladder = self._rungs(request, order)
        if not size.loads:
            return ladder
        weights = {samples: size.weigh(int(samples)) for samples in {rung.size for rung in ladder}}
        return tuple(rung._replace(size=weights[rung.size]) for rung in ladder)

    def _levels_at(self, rung: Rung, order: list[str], request: Request) -> tuple[tuple[str, int], ...]:
        levels, depth = [], rung.depth % PAGED
        for name in self._beside_paging(order) if rung.depth >= PAGED else order:
            if depth and name != SPLIT and (level := min(depth, self._levels(name, request))):
                levels.append((name, level))
                depth -= level
        return tuple(levels)

    def _size_of(self, request: Request, plan: Plan) -> MicroBatchSize:
        levels = plan.levels
        depth = sum(levels[name] for name in levels if not self._remedies[name].stays_on) if levels else 0
        return MicroBatchSize(
            request.size.weigh(plan.sizes[0]), request.size.width, depth + PAGED * plan.is_paged
        )

    def _fewest_micro_batches(self, request: Request) -> int:
        return 1 if self._options.micro_batch_size is None else self._rungs(request, [])[0].micro_batches

    def _next_to_keep_on(self, request: Request, plan: Plan) -> str | None:
        """The remedy that would stay on, if this failed plan has used up all that come before it."""
        order, failed = self._order(request), self._size_of(request, plan)
        for position, name in enumerate(order):
            is_waiting = self._remedies[name].stays_on and name not in plan.levels
            if is_waiting and not self.obstacle(name, request):
                last = self._ladder(request, order[:position])[-1]
                return name if failed.rows <= last.size and failed.depth >= last.depth else None
        return None

    def _follow_hints(self, hints: CudaHints, request: Request, plan: Plan) -> None:
        if hints.thrashes(request.device) and self._can_split_further(request, plan):
            self._search.failed(self._size_of(request, plan))
            self._search.gap = WIDEST_GAP  # A probe would succeed, and thrash again.
        elif self._search.probe_is_due and hints.probe_is_pointless(request.device):
            self._search.waited = 0

    def _can_split_further(self, request: Request, plan: Plan) -> bool:
        """Whether a smaller split is possible and exact. Speed alone is no reason to change the result."""
        may_split = request.split_limits().is_exact and SPLIT in self._allowed
        is_only_split = not self._size_of(request, plan).depth
        return (
            may_split and is_only_split and self._rungs(request, [SPLIT])[-1].micro_batches > len(plan.sizes)
        )


@functools.lru_cache(maxsize=256)
def _plan(
    rows: int, micro_batches: int, levels: tuple[tuple[str, int], ...], is_probe: bool, is_paged: bool = False
) -> Plan:
    return Plan(even_sizes(rows, micro_batches), dict(levels), is_probe, is_paged)


@contextmanager
def _nested(managers: Iterator[AbstractContextManager[object]]) -> Iterator[None]:
    with ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        yield
