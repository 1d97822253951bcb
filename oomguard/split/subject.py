"""What a check needs from whoever asks for it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from oomguard.batches.leaves import Path
from oomguard.snapshot.random import RandomState
from oomguard.split.calls import Call, Span
from oomguard.split.repeatable import CheckPrecision
from oomguard.split.rules import Layout
from oomguard.split.weights import Weighted

T = TypeVar("T")


Aid = Callable[[], AbstractContextManager[object]]


Weigh = Callable[[Call], Weighted]


class Attempter(Protocol):
    """Calls `action` as an attempt of its own, which may not fit. Returns its result, or its error."""

    def __call__(self, action: Callable[[], T]) -> T | Exception: ...


class Subject(Protocol):
    """Something that is to be run in parts."""

    def call(self, span: Span, weigh: Weigh | None, data: Any = None, kept: Collection[str] = ()) -> Call:
        """Restore the state but for the `kept` names, and run these rows, or `data` in their place.

        It traces the call, and runs its backward pass if `weigh` is given.
        """

    def take_gradients(self) -> list[list[float]]:
        """Return a few values of each gradient, and drop the gradients."""

    def layout(self, spans: Sequence[Span]) -> Layout: ...


@dataclass
class Task:
    """What a check is asked to examine, and the means that it has.

    Attributes:
        spans: The rows of each real micro-batch.
        smallest: The fewest rows that a call may have.
        random: Gives the RNG states that each call starts from.
        compares_all_rows: Whether to begin with the values of the whole batch, without gradients.
        is_repeat: Batches have relied on the rules, so a rule that fails is a finding, and is not replaced.
        only_learns: Splitting is known to change the result, and only the rules are needed.
        odd_rows: The smaller and the larger of the neighbouring rows that differ most in shape.
        aids: Ways to make two micro-batches fit, the quickest first.
        is_optional: Whether a value can be left out, so that its difference does not count.
        has_room: Whether the host has room for so many times one micro-batch's peak, and its total.
        shuffles: Yields some rows in three orders, if they can be reordered.
        is_settled: Whether the rules give every value of the real micro-batches.
        aim: The rows that have called for this check.
        on_any_rank, least: Under FSDP2 all ranks must run the same passes, so they vote on those.
    """

    spans: Sequence[Span]
    smallest: int
    trains: bool
    precision: CheckPrecision
    random: Callable[[], RandomState]
    compares_all_rows: bool
    is_repeat: bool = False
    only_learns: bool = False
    may_take_groups: bool = True
    odd_rows: tuple[int, int] | None = None
    aids: Sequence[Aid] = ()
    is_optional: Callable[[Path], bool] = lambda path: False
    has_room: Callable[[float, float], bool] = lambda peaks, totals: True
    shuffles: Callable[[Span], Iterator[Any]] | None = None
    is_settled: Callable[[], bool] = lambda: True
    aim: Span | None = None
    on_any_rank: Callable[[bool], bool] = bool
    least: Callable[[int], int] = int
