"""Nested batches of random structure. Each structure is a function from sample numbers to a batch."""

import itertools
from collections import OrderedDict

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from oomguard.batches import Batch
from tests import effort
from tests.batches.same import assert_same, run_split
from tests.batches.test_cutting import Frozen, Pair

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=effort.examples(200))


def numbered(shape):
    return lambda ids: torch.stack([torch.full(shape, float(i)) for i in ids])


def nested(fields, containers):
    def contain(kind, left, right):
        return lambda ids: kind(left(ids), right(ids))

    return st.recursive(fields, lambda inner: st.builds(contain, containers, inner, inner), max_leaves=6)


shapes = st.lists(st.integers(1, 4), max_size=3)
clear_fields = shapes.map(numbered) | st.sampled_from(
    [
        np.array,
        lambda ids: [f"sample {i}" for i in ids],
        lambda ids: [{"id": i, "x": torch.full((i + 1,), i)} for i in ids],
        lambda ids: None,
        lambda ids: "shared",
        lambda ids: 0.5,
    ]
)
per_sample_tensors = shapes.map(lambda shape: lambda ids: list(numbered(shape)(ids)))
named = st.sampled_from([Pair, Frozen, lambda a, b: {"a": a, "b": b}, lambda a, b: OrderedDict(b=b, a=a)])
unnamed = st.sampled_from([lambda a, b: (a, b), lambda a, b: [a, b]])
part_sizes = st.lists(st.integers(1, 4), min_size=2, max_size=4)


def labelled(structure):
    return lambda ids: {"labels": torch.tensor(ids), "rest": structure(ids)}


def bounds(sizes):
    return list(itertools.pairwise([0, *itertools.accumulate(sizes)]))


@seeded
@given(nested(clear_fields, named).map(labelled), part_sizes)
def test_named_fields_are_always_cut_and_joined_back(collate, sizes):
    ids = list(range(sum(sizes)))
    batch = Batch(collate(ids))
    parts = [batch.cut(start, stop) for start, stop in bounds(sizes)]
    assert_same(parts, [collate(ids[start:stop]) for start, stop in bounds(sizes)])
    assert_same(run_split(lambda part: part, collate(ids), max(sizes))[0], collate(ids))


@seeded
@given(nested(clear_fields | per_sample_tensors, named | unnamed).map(labelled), part_sizes)
def test_any_nesting_is_cut_rightly_or_refused(collate, sizes):
    ids = list(range(sum(sizes) + 1))  # In a batch of two, a pair of shared values is one for each sample.
    batch = Batch(collate(ids))
    if batch.rows is None:
        assert "split=" in batch.refusal
        return
    for start, stop in bounds(sizes):
        assert_same(batch.cut(start, stop), collate(ids[start:stop]))


@seeded
@given(nested(clear_fields | per_sample_tensors, named | unnamed), part_sizes)
def test_any_nesting_is_joined(collate, sizes):
    ids = torch.arange(sum(sizes) + 1)

    joined, stats = run_split(lambda part: collate(part.tolist()), ids, max(sizes))

    assert_same(joined, collate(ids.tolist()))
    assert stats.exact
