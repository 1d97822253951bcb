"""What each attempt gets, on a device that is a formula."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomguard.remedies import BatchSize, Plan, Request, SplitLimits
from oomguard.remedies.chunking import Chunking
from oomguard.remedies.offload import Offload
from oomguard.remedies.search import REMEMBERED
from tests import effort
from tests.remedies.simulation import SHAPES, Run, blocks_of, ratios, up_to

ALL = ("split", "checkpointing", "bf16")


def anything(plan):
    return True


def nothing(plan):
    return False


def steps(plans):
    return [(plan.sizes[0], blocks_of(plan), ("bf16" in plan.levels)) for plan in plans]


@pytest.mark.parametrize(
    "workload",
    [
        "steady shortage",
        "1 batch in 50 is 8 times longer",
        "a neighbour for 11 steps",
        "a neighbour for 100 steps",
        *(f"mixed lengths, {shape}" for shape in SHAPES),
    ],
)
def test_forward_passes_are_within_a_tenth_of_the_fewest(workload):
    assert max(ratios(workload, seeds=3)) <= 1.10


def test_a_neighbour_that_keeps_returning_costs_under_a_tenth_on_average():
    found = ratios("a neighbour for 50 steps in every 100", seeds=5)
    assert sum(found) / len(found) <= 1.10


def test_halves_then_finds_the_largest_even_cut():
    run = Run()
    plans = run.batches(300, up_to(11))
    assert [plan.sizes for plan in plans] == [(8,) * 4] + [(11, 11, 10)] * 299
    assert [plan.is_probe for plan in run.failures] == [False, False] + [True] * (len(run.failures) - 2)


def test_probes_grow_rare():
    run = Run()
    run.batches(10_000, up_to(11))
    before = len(run.failures)
    run.batches(1000, up_to(11))
    assert 0 < len(run.failures) - before < 20


def test_long_batches_are_split_before_they_fail_and_short_ones_not_at_all():
    run = Run()
    run.batches(3, up_to(11))
    run.failures.clear()
    assert run.batch(up_to(5), length=128).sizes[0] <= 5
    assert run.batch(anything, length=16) == Plan((32,))
    assert not run.failures


def test_grows_back_and_takes_checkpointing_off():
    run = Run(blocks=8)
    assert steps(run.batches(8, lambda plan: blocks_of(plan) >= 3, rows=None))[-1] == (1, 3, False)
    assert run.batches(15, anything, rows=None)[-1] == Plan((1,))


def test_grow_false_keeps_what_was_found():
    run = Run(grow=False)
    found = run.batch(up_to(11))
    assert set(run.batches(100, anything)) == {found}
    assert run.batch(anything, length=128).sizes[0] == found.sizes[0] // 2


def test_resumes_where_it_was_then_grows_on_a_larger_device():
    small, large = Run(), Run()
    small.batches(500, up_to(11))
    large.planner.load_state_dict(json.loads(json.dumps(small.planner.state_dict())))
    plans = large.batches(6, anything)
    assert (plans[0].sizes, plans[-1].sizes) == ((11, 11, 10), (32,))


def test_one_load_with_two_needs_does_not_oscillate():
    run = Run()
    for _ in range(300):
        run.batch(anything)
        run.batch(up_to(11))
    assert len(run.failures) < 0.04 * run.passes


def test_needs_that_the_size_does_not_show():
    run, draw = Run(), random.Random(0)
    for _ in range(600):
        run.batch(up_to(draw.randint(8, 24)))
    assert len(run.failures) < 0.08 * run.passes
    assert run.passes < 1.1 * 600 * 4  # What a fixed size of 8, the only safe one, would take.


def test_a_one_off_failure_is_soon_forgotten():
    run = Run()
    run.batches(5, anything)
    run.batch(lambda plan: bool(run.failures))
    assert run.batches(12, anything)[-1] == Plan((32,))


def test_a_hopeless_batch_ends_soon_and_leaves_no_mark():
    run = Run(blocks=20, remedies=ALL)
    assert run.batch(nothing) is None
    halving = [(size, 0, False) for size in (32, 16, 8, 4, 2, 1)]
    assert steps(run.failures) == [*halving, (1, 20, False), (1, 20, True)]
    assert run.batch(anything) == Plan((32,))


@pytest.mark.parametrize(
    ("options", "exact", "expected"),
    [
        ({}, True, [(2, 0, False), (1, 0, False), (1, 4, False)]),
        ({}, False, [(2, 0, False), (2, 4, False), (1, 4, False)]),
        ({"remedies": ["checkpointing", "split"]}, True, [(2, 0, False), (2, 4, False), (1, 4, False)]),
        ({"remedies": ["bf16", "split"]}, True, [(2, 0, False), (1, 0, False), (1, 0, True)]),
        ({"remedies": ["bf16", "split"]}, False, [(2, 0, False), (2, 0, True), (1, 0, True)]),
        (
            {"remedies": ALL, "strict": True},
            False,
            [(2, 0, False), (2, 4, False), (2, 4, True), (1, 4, True)],
        ),
        ({"micro_batch_size": 1}, False, [(1, 0, False), (1, 4, False)]),
        ({"training": False}, True, [(2, 0, False), (1, 0, False)]),
        ({"remedies": []}, True, [(2, 0, False)]),
    ],
)
def test_the_order_of_remedies(options, exact, expected):
    run = Run(blocks=4, **options)
    run.limits = SplitLimits(exact, options.get("strict", False))
    run.batch(nothing, rows=2)
    assert steps(run.failures) == expected


def test_learning_that_splitting_is_inexact_changes_the_plan_at_once():
    remedies, request = Run(blocks=4).planner, Request(BatchSize(8, 80))
    assert remedies.failed(request, remedies.plan(request))
    assert remedies.plan(request).remedies == ("split",)
    request = request._replace(split_limits=lambda: SplitLimits(is_exact=False))
    assert remedies.plan(request) == Plan((8,), {"checkpointing": 4})


def test_bf16_stays_on_and_lets_the_other_remedies_go():
    run = Run(blocks=4, remedies=ALL)
    run.batch(lambda plan: "bf16" in plan.levels)
    assert run.batches(5, anything)[-1] == Plan((32,), {"bf16": 1})
    for remedies, expected in ((ALL, True), (ALL[:2], False)):
        resumed = Run(remedies=remedies)
        resumed.planner.load_state_dict(run.planner.state_dict())
        assert ("bf16" in resumed.batch(anything).levels) == expected


@pytest.fixture
def can_chunk_and_offload(monkeypatch):
    for remedy in (Chunking, Offload):
        monkeypatch.setattr(remedy, "why_unusable", lambda *_: None)


def at_least(**levels):
    return lambda plan: all(plan.levels.get(name, 0) >= level for name, level in levels.items())


@pytest.mark.usefixtures("can_chunk_and_offload")
@pytest.mark.parametrize("offload", [1, 7, 16, 17])
@pytest.mark.parametrize("chunking", range(4, 11))
def test_chunking_and_offloading_both_settle_on_the_least_that_fits(chunking, offload):
    least = {"checkpointing": 4, "chunking": chunking, "offload": offload}
    plans = Run(blocks=4).batches(50, at_least(**least), rows=1)
    assert all(plan.levels == least for plan in plans[8:])


@pytest.mark.usefixtures("can_chunk_and_offload")
def test_the_first_batch_that_is_offloaded_has_few_chunks():
    plans = Run(grow=False).batches(5, at_least(chunking=2, offload=3), rows=1)
    assert all(plan.levels == {"chunking": 4, "offload": 16} for plan in plans)


@pytest.mark.usefixtures("can_chunk_and_offload")
def test_chunking_and_offloading_follow_memory_that_comes_and_goes():
    run = Run()
    for chunking, offload in ((6, 9), (9, 12), (5, 3), (8, 17), (4, 2)):
        least = {"chunking": chunking, "offload": offload}
        assert run.batches(60, at_least(**least), rows=1)[-1].levels == least


@pytest.mark.usefixtures("can_chunk_and_offload")
def test_a_stored_state_that_offloaded_beside_the_most_chunks_is_only_a_start():
    run = Run()
    run.planner.load_state_dict({"bf16": False, "fits": [[1, 65, 10 + 5]], "fails": [[1, 65, 10 + 4]]})
    plans = run.batches(12, at_least(chunking=6, offload=5), rows=1)
    assert plans[-1].levels == {"chunking": 6, "offload": 5}


@settings(derandomize=True, deadline=None, max_examples=effort.examples(60))
@given(
    order=st.permutations(ALL),
    smallest=st.integers(1, 3),
    spare=st.none() | st.integers(2, 20),
    grow=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_any_history_gives_valid_plans_and_short_searches(order, smallest, spare, grow, seed):
    largest = spare and smallest + spare
    run = Run(blocks=5, remedies=order, min_micro_batch_size=smallest, micro_batch_size=largest, grow=grow)
    draw = random.Random(seed)
    for _ in range(40):
        rows, chance = draw.choice([3, 5, 32, 64]), draw.choice([0, 0.3, 0.9])
        run.limits = SplitLimits(run.limits.is_exact & (draw.random() > 0.03))
        run.failures.clear()
        plan = run.batch(
            lambda _, p=chance: draw.random() < p, rows=rows, length=draw.choice([1, 30, 40, 500])
        )
        assert len(run.failures) <= rows.bit_length() + 4
        for sizes in (tried.sizes for tried in [*run.failures, plan] if tried):
            assert sum(sizes) == rows
            assert smallest <= sizes[-1] <= sizes[0] <= min(sizes[-1] + 1, largest or rows)
    assert max(len(run.planner.state_dict()[kind]) for kind in ("fits", "fails")) <= REMEMBERED
