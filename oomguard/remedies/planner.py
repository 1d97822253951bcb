"""The planner decides which remedies each attempt gets, and learns from how the attempt went.

The remedies that keep the result exact come first, in the user's order, and each is used up before the next
begins. One that `has_fixed_cost` may then make the earlier ones needless, and a later one may make its higher
levels needless. Paging follows them, and starts from the whole batch again, since each micro-batch or chunk
would fetch the weights anew. The candidates after that one are for when CPU memory is full too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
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
from oomguard.remedies.search import (
    FIRST_GAP,
    PAGED,
    WIDEST_GAP,
    Bounds,
    Candidate,
    Candidates,
    Levels,
    MemoryNeed,
    Search,
    even_sizes,
    list_candidates,
    micro_batch_counts,
)

_STATS_EVERY = 16  # Batches between two looks at the allocator's statistics, which are slow to gather.
_THRASHING_LOOKS = 2
_MOST_SHRINKS = 2  # If these did not end the allocator's retries, the micro-batch size is not their cause.
_MOST_SKIPPED_PROBES = 8  # A probe may fit with no more free memory, since fragmentation changes too.
_MORE_ROOM = 1.02


class BatchSize(NamedTuple):
    """This counts the samples of a batch (None if it cannot be cut), and the elements of its tensors."""

    rows: int | None
    elements: int
    loads: tuple[int, ...] = ()  # The tokens and patches of each sample, if those differ.

    def weigh(self, samples: int) -> float:
        """Return how many average samples the heaviest run of so many neighbouring samples amounts to."""
        if not self.loads:
            return samples
        totals = list(accumulate(self.loads, initial=0))
        heaviest = max(after - before for before, after in zip(totals, totals[samples:], strict=False))
        return heaviest * len(self.loads) / totals[-1]

    @property
    def width(self) -> int:
        """The elements of one sample."""
        return max(self.elements // (self.rows or 1), 1)


class SplitLimits(NamedTuple):
    """This is what is known about splitting one batch."""

    is_exact: bool = True  # False once splitting has a caveat. It then comes after the exact remedies.
    is_forbidden: bool = False  # `strict` stops for that caveat, so splitting comes last.
    smallest: int = 1  # The fewest samples that a micro-batch may have.
    refused: frozenset[int] = frozenset()  # The numbers of micro-batches that the step cannot take.


class Request(NamedTuple):
    """This is a batch to plan for. `split_limits` is a function, so that a whole batch skips that work."""

    size: BatchSize
    device: torch.device = CPU
    split_limits: Callable[[], SplitLimits] = SplitLimits


@dataclass
class _FailingBatch:
    """This is a batch that has failed and is not yet done."""

    search_before: Search
    failures: int = 0
    kept_on: tuple[str, ...] = ()  # The remedies that will stay on if it fits with them.


class Planner:
    """A planner plans each attempt of one kind of batch: training has one, and evaluation another.

    Args:
        can_page: Tells whether a device can be paged. Its second argument asks to try that out, if it is
            not yet known.
        reads_allocator: Without CUDA's statistics, the plans follow from the calls alone, so that planners
            that get the same calls decide alike.

    Attributes:
        is_at_rest: The last batch has fitted, and nothing suggests that the next needs a remedy.
    """

    def __init__(
        self,
        scope: RemedyScope,
        can_page: Callable[[torch.device, bool], bool] = lambda device, tries: False,
        reads_allocator: bool = True,
    ) -> None:
        self._options, self._can_page = scope.options, can_page
        usable = (name for name in REMEDIES if scope.training or remedy_class(name).helps_evaluation)
        self._remedies = {name: remedy_class(name)(scope) for name in usable}
        self._allowed = [name for name in self._options.remedies if name in self._remedies]
        self._search = Search(self._options.grow)
        self._hints = _AllocatorHints() if reads_allocator else None
        self._batches = 0
        self.is_at_rest = False
        self._failing: dict[BatchSize, _FailingBatch] = {}
        self._kept_on: tuple[str, ...] = ()  # The remedies that have come on for good.
        self._dropped: dict[str, str] = {}  # With the reason for each.
        self._smallest_use_split_only = False

    @property
    def has_failed(self) -> bool:
        return bool(self._search.bounds.fails)

    def skips_batch(self) -> bool:
        """Ask before a batch that is no larger than one that has fitted. True if it needs no plan."""
        if skips := self.is_at_rest and (self._batches + 1) % _STATS_EVERY != 0:
            self._batches += 1
        return skips

    def plan(self, request: Request) -> Plan:
        """Choose how to run the next attempt of this batch."""
        size = request.size
        failing, rows = self._failing.get(size), size.rows or 1
        names = self._kept_on if failing is None else (*self._kept_on, *failing.kept_on)
        # A resumed run may have moved to a device on which one of them cannot be used.
        kept_on = tuple((name, 1) for name in names if not self.why_unusable(name, request))
        if failing is None and not self._search.bounds.fails:
            return _plan(rows, self._fewest_micro_batches(request), kept_on, self._search.is_growing)
        candidates = self._candidates(request)
        if failing is None:
            index, is_probe = self._search.first_choice(candidates, size.width)
        else:
            index, is_probe = self._search.next_choice(candidates, size.width, failing.failures), False
        chosen = candidates[index]
        if (is_paged := chosen.total_level >= PAGED) and not self._can_page(request.device, True):
            return self.plan(request)  # Now that this is known, no candidate is paged.
        is_smallest = chosen is candidates[-1] and chosen.stage[0] == SPLIT
        if is_smallest and self._smallest_use_split_only:
            chosen = chosen._replace(levels=(), total_level=PAGED * is_paged)
        return _plan(rows, chosen.micro_batches, chosen.levels + kept_on, is_probe, chosen.total_level)

    def plan_paged(self, request: Request) -> Plan | None:
        """Skip to paging, for a batch whose weights do not fit. Returns None if there is no paging."""
        if OFFLOAD not in self._options.remedies or not self._can_page(request.device, True):
            return None
        *_, last = (one for one in self._candidates(request) if one.total_level < PAGED)
        self._count_as_failed(MemoryNeed(last.rows, request.size.width, last.total_level))
        return self.plan(request)

    def succeeded(self, request: Request, plan: Plan) -> Plan:
        """Learn from an attempt that fitted, and return the plan as it really ran."""
        self._batches += 1
        self._failing.pop(request.size, None)
        need = self._need_of(request, plan)
        extra_passes = len(plan.sizes) - self._fewest_micro_batches(request) + (need.total_level > 0)
        self._search.fitted(need, extra_passes)
        for name in plan.levels:
            if self._remedies[name].stays_on and name not in self._kept_on:
                self._kept_on += (name,)
                if self._options.grow:  # What failed without it may fit now.
                    self._search.start_over(remember=Bounds())
        if self._hints is not None and request.device.type == "cuda":
            self._follow_hints(self._hints, request, plan)
        may_need_remedy = self._failing or self._kept_on or self._options.micro_batch_size
        self.is_at_rest = self._search.is_at_rest and not may_need_remedy
        idle = frozenset(name for name in plan.levels if self._remedies[name].was_idle)
        return replace(plan, idle=idle) if idle else plan

    def failed(self, request: Request, plan: Plan) -> Plan | None:
        """Learn from a failed attempt, and return the next plan. None if there is nothing else to try."""
        self.is_at_rest = False
        failing = self._failing.setdefault(request.size, _FailingBatch(copy(self._search)))
        failing.failures += 1
        if self._hints is not None:
            self._hints.note_failure(was_probe=plan.is_probe)
        if (name := self._next_to_keep_on(request, plan)) is not None:
            failing.kept_on += (name,)  # The candidate does not count as failed, so it gets another attempt.
            return self.plan(request)
        self._count_as_failed(self._need_of(request, plan))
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
        last = self._candidates(request)[-1]
        can_help = last.stage[0] == SPLIT and bool(last.levels)
        self._smallest_use_split_only ^= can_help
        return can_help

    def drop(self, name: str, reason: str) -> None:
        """Do without this remedy for the rest of the run."""
        self._dropped[name] = reason

    def model_has_changed(self) -> None:
        for remedy in self._remedies.values():
            remedy.model_has_changed()

    def state_dict(self) -> dict[str, Any]:
        bounds = self._search.bounds
        kept_on = {name: name in self._kept_on for name, remedy in self._remedies.items() if remedy.stays_on}
        return {**kept_on, "fits": [*map(list, bounds.fits)], "fails": [*map(list, bounds.fails)]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        bounds = Bounds(tuple(MemoryNeed(*entry) for entry in state["fits"]))
        for failure in (MemoryNeed(*entry) for entry in state["fails"]):
            bounds = (bounds.explaining(failure, fitted=False) or bounds).with_failure(failure)
        # This may be a larger device, so the first probe comes early.
        self._search = Search(self._options.grow, bounds, waited=FIRST_GAP // 2)
        self._kept_on = tuple(name for name in self._allowed if state.get(name))
        self._failing, self.is_at_rest = {}, False

    # Turning remedies on.

    @contextmanager
    def around_attempt(self, levels: Mapping[str, int]) -> Iterator[None]:
        with ExitStack() as stack:
            for name, level in levels_in_force(levels).items():
                stack.enter_context(self._remedies[name].around_attempt(level))
            yield

    @contextmanager
    def around_forward(self, levels: Mapping[str, int], device: torch.device) -> Iterator[None]:
        with ExitStack() as stack:
            for name, level in levels_in_force(levels).items():
                stack.enter_context(self._remedies[name].around_forward(level, device))
            yield

    def aids_for_a_check(self, request: Request) -> list[dict[str, int]]:
        """List levels with which the split check may fit: a quick set, and then all exact remedies.

        The check may use the remedies that are not allowed too.
        """
        exact = (name for name, remedy in self._remedies.items() if name != SPLIT and remedy.caveat is None)
        usable = {name: levels for name in exact if (levels := self._levels_to_try(name, request))}
        quick = {name: usable[name][0] for name in list(usable)[:1]}
        highest = {name: levels[-1] for name, levels in usable.items()}
        # A level that replaces another remedy can need more memory than the one below it.
        together = {name: level - bool(remedy_class(name).replaces(level)) for name, level in highest.items()}
        sets = [quick, together, highest]
        return [levels for before, levels in zip([{}, *sets], sets, strict=False) if levels != before]

    # Questions for messages and for the retry loop.

    def why_unusable(self, name: str, request: Request) -> str | None:
        """Say why this remedy cannot be used, as the end of a sentence."""
        return self._dropped.get(name) or self._remedies[name].why_unusable(request.device)

    def untried(self, request: Request, only_exact: bool = False) -> list[str]:
        """Return sentences on the remedies that were not allowed, or could not be used."""
        sentences = []
        for name, remedy in self._remedies.items():
            reason = self.why_unusable(name, request)
            if name not in self._allowed and reason is None and not (only_exact and remedy.caveat):
                sentences.append(f'Add "{name}" to `remedies`: {remedy.offer}.')
            elif name in self._allowed and reason is not None:
                sentences.append(f'"{name}" could not be used: {reason}.')
        if self._options.min_micro_batch_size > request.split_limits().smallest:
            sentences.append(f"Lower min_micro_batch_size, which is {self._options.min_micro_batch_size}.")
        return sentences

    def found_caveats(self, plan: Plan) -> list[Caveat]:
        return list(filter(None, (self._remedies[name].found_caveat() for name in plan.levels)))

    def shortfalls(self) -> list[str]:
        return list(filter(None, (remedy.shortfall() for remedy in self._remedies.values())))

    def goes_past(self, name: str, plan: Plan) -> bool:
        """Tell whether the plan uses a remedy that the user has listed after this one."""
        listed = self._options.remedies
        later = listed[listed.index(name) + 1 :] if name in listed and not plan.is_paged else ()
        return any(one in later for one in plan.remedies)

    # Listing the candidates.

    def _candidates(self, request: Request, order: Sequence[str] | None = None) -> Candidates:
        """List the ways to run the batch with the remedies in `order`, or with all that are allowed."""
        limits, size, counts = request.split_limits(), request.size, self._counts(request)
        order = self._order(limits) if order is None else order
        remedies = [(name, self._levels_to_try(name, request)) for name in order]
        rows = size.rows or 1
        first = Candidate(counts[0], -(-rows // counts[0]))
        if OFFLOAD in self._options.remedies and self._can_page(request.device, False):
            exact = tuple(one for one in remedies if self._priority(one[0], limits) == 0)
            helpers = {
                name: tried[-1] for name, tried in remedies if tried and remedy_class(name).helps_paging
            }
            others = tuple(one for one in remedies if one[0] not in (OFFLOAD, *helpers))
            total = PAGED + sum(helpers.values())
            paged = first._replace(levels=tuple(helpers.items()), total_level=total, stage=(OFFLOAD, ()))
            found = list_candidates(first, rows, counts, exact) + list_candidates(paged, rows, counts, others)
        else:
            found = list_candidates(first, rows, counts, tuple(remedies))
        if not size.loads:
            return found
        weights = {samples: size.weigh(int(samples)) for samples in {one.rows for one in found}}
        return tuple(one._replace(rows=weights[one.rows]) for one in found)

    def _order(self, limits: SplitLimits) -> list[str]:
        return sorted(self._allowed, key=lambda name: self._priority(name, limits))

    def _priority(self, name: str, limits: SplitLimits) -> int:
        """Return 0 for an exact remedy, 1 for one with a caveat, and 2 for one that would stop the run."""
        if name == SPLIT:
            return 0 if limits.is_exact else 2 if limits.is_forbidden else 1
        return int(self._remedies[name].caveat is not None)

    def _levels_to_try(self, name: str, request: Request) -> tuple[int, ...]:
        """A remedy that stays on adds no candidates, since the search must not turn it off again."""
        remedy = self._remedies[name]
        return () if remedy.stays_on or self.why_unusable(name, request) else tuple(remedy.levels_to_try())

    def _counts(self, request: Request) -> tuple[int, ...]:
        options, limits = self._options, request.split_limits()
        smallest = max(limits.smallest, options.min_micro_batch_size)
        return micro_batch_counts(request.size.rows or 1, smallest, options.micro_batch_size, limits.refused)

    def _fewest_micro_batches(self, request: Request) -> int:
        return 1 if self._options.micro_batch_size is None else self._counts(request)[0]

    # Learning.

    def _need_of(self, request: Request, plan: Plan) -> MemoryNeed:
        return MemoryNeed(request.size.weigh(plan.sizes[0]), request.size.width, plan.total_level)

    def _count_as_failed(self, need: MemoryNeed) -> None:
        self.is_at_rest = False
        self._search.failed(need)

    def _next_to_keep_on(self, request: Request, plan: Plan) -> str | None:
        """Name the remedy that would stay on, if this failed plan has used up all that come before it."""
        order, failed = self._order(request.split_limits()), self._need_of(request, plan)
        for position, name in enumerate(order):
            is_waiting = self._remedies[name].stays_on and name not in plan.levels
            if is_waiting and not self.why_unusable(name, request):
                last = self._candidates(request, order[:position])[-1]
                return name if failed.rows <= last.rows and failed.total_level >= last.total_level else None
        return None

    def _follow_hints(self, hints: _AllocatorHints, request: Request, plan: Plan) -> None:
        thrashes = self._batches % _STATS_EVERY == 0 and hints.thrashes(request.device)
        if thrashes and self._can_split_further(request, plan):
            self._count_as_failed(self._need_of(request, plan))
            self._search.gap = WIDEST_GAP  # A probe would succeed, and thrash again.
        elif self._search.probe_is_due and hints.probe_is_pointless(request.device):
            self._search.waited = 0

    def _can_split_further(self, request: Request, plan: Plan) -> bool:
        """Tell whether a finer split is possible and exact. Speed is no reason to change the result."""
        may_split = request.split_limits().is_exact and SPLIT in self._allowed
        return may_split and not plan.total_level and self._counts(request)[-1] > len(plan.sizes)


@functools.lru_cache(maxsize=256)
def _plan(rows: int, micro_batches: int, levels: Levels, is_probe: bool, total_level: int = 0) -> Plan:
    return Plan(even_sizes(rows, micro_batches), dict(levels), is_probe, total_level >= PAGED, total_level)


class _AllocatorHints:
    """CUDA's statistics tell when a probe is pointless, and when the allocator keeps emptying its cache.

    Nothing here waits for the GPU or resets a figure. Both rules are tested only against a fake allocator.
    """

    def __init__(self) -> None:
        self._thrashing_looks = self._shrinks = self._skipped_probes = 0
        self._retries: int | None = None
        self._room: int | None = None

    def note_failure(self, *, was_probe: bool) -> None:
        self._retries = None  # A failed allocation counts as a retry too.
        if not was_probe:
            self._room = None

    def probe_is_pointless(self, device: torch.device) -> bool:
        """Tell whether there is no more room than at the last probe."""
        room = known_room(device) or 0
        has_no_more = self._room is not None and room <= self._room * _MORE_ROOM
        if has_no_more and self._skipped_probes < _MOST_SKIPPED_PROBES:
            self._skipped_probes += 1
            return True
        self._room, self._skipped_probes = room, 0
        return False

    def thrashes(self, device: torch.device) -> bool:
        """Tell whether `num_alloc_retries` keeps rising, which smaller micro-batches may end."""
        before, self._retries = self._retries, allocation_retries(device)
        if before is None:
            return False
        if self._retries - before < _STATS_EVERY // 2:
            self._thrashing_looks = self._shrinks = 0
            return False
        self._thrashing_looks += 1
        if self._thrashing_looks < _THRASHING_LOOKS or self._shrinks == _MOST_SHRINKS:
            return False
        self._thrashing_looks, self._shrinks, self._room = 0, self._shrinks + 1, known_room(device)
        return True
