"""Batches whose objects refer to one another take time in proportion to their number."""

import sys
from dataclasses import dataclass, field

import pytest
import torch

from oomguard.batches import Batch, CannotSplit, cloned, detached, tensors
from oomguard.split.join import concatenate
from tests.batches.test_cutting import Custom


@dataclass(eq=False, repr=False)
class Node:
    index: int
    features: torch.Tensor = field(default_factory=lambda: torch.ones(3))
    links: object = ()


def grid(count, container=list):
    nodes = [Node(index) for index in range(count)]
    for index, node in enumerate(nodes):
        node.links = container(
            nodes[i] for i in (index + 1, index - 1, index + 4, index - 4) if 0 <= i < count
        )
    return nodes[0]


def diamonds(count):
    node = Node(0)
    for index in range(1, count):
        node = Node(index, links=[node, node])
    return node


def nested_tuples(count):
    inner = ()
    for _ in range(count):
        inner = (inner, inner)
    return Node(0, links=inner)


SHAPES = {
    "grid": grid,
    "grid of tuples": lambda count: grid(count, tuple),
    "diamonds": diamonds,
    "nested tuples": nested_tuples,
}
ACTIONS = {
    "measure": lambda data: Batch(data).elements,
    "cut": lambda data: Batch(data).cut(0, 1),
    "restore": lambda data: (
        batch := Batch(data),
        batch.changed_field(),
        batch.drop_additions(),
        batch.whole(),
    ),
    "copy": lambda data: (cloned(data), detached(data), list(tensors(data))),
    "join": lambda data: concatenate([data, data], [0]),
}


def calls_made_by(action, *arguments):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event == "call"
        assert calls < 2_000_000

    sys.setprofile(count)
    try:
        action(*arguments)
    finally:
        sys.setprofile(None)
    return calls


def with_graphs(make, count):
    return {"x": torch.ones(2, 4), "graphs": [make(count), make(count)]}


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_work_is_linear_in_the_linked_objects(shape, action):
    few, many = (calls_made_by(ACTIONS[action], with_graphs(SHAPES[shape], count)) for count in (96, 384))
    assert many < 5 * few


def test_the_work_is_linear_in_the_fields_of_one_row():
    def data(count):
        return {
            "x": torch.ones(4, 7),
            "y": torch.ones(4),
            **{f"f{i}": torch.ones(1, 7) for i in range(count)},
        }

    few, many = (calls_made_by(ACTIONS["cut"], data(count)) for count in (250, 1000))
    assert many < 5 * few
    assert Batch(data(1000)).cut(0, 2)["f999"].shape == (1, 7)


def test_the_work_is_linear_in_objects_of_unknown_layout_that_share_one():
    def data(count):
        shared = Custom([Custom(index) for index in range(count)])
        return {"x": torch.ones(count), "objects": [Custom(shared) for _ in range(count)]}

    few, many = (calls_made_by(ACTIONS["restore"], data(count)) for count in (50, 200))
    assert many < 5 * few


def reachable(root):
    found, waiting = {}, [root]
    while waiting:
        if id(node := waiting.pop()) not in found:
            found[id(node)] = node
            waiting += node.links
    return list(found.values())


@pytest.mark.parametrize("shape", ["grid", "grid of tuples", "diamonds"])
def test_a_micro_batch_has_a_whole_copy_of_each_graph_as_it_was_received(shape):
    data = with_graphs(SHAPES[shape], 1500)
    originals = reachable(data["graphs"][1])
    batch = Batch(data)
    for node in originals:
        node.hidden = "left by a failed attempt"
    (root,) = batch.cut(1, 2)["graphs"]
    copies = reachable(root)
    assert not any(hasattr(node, "hidden") for node in copies)
    for copy, original in zip(copies, originals, strict=True):
        assert copy.features is original.features
        assert [node.index for node in copy.links] == [node.index for node in original.links]
    max(originals, key=lambda node: abs(node.index - root.index)).features.add_(1)
    assert batch.changed_field().endswith("features")


def test_a_container_that_occurs_twice_is_cut_and_counted_in_both_places():
    shared = {f"field {index}": torch.ones(4, 2) for index in range(2000)}
    batch = Batch({"student": shared, "teacher": shared})
    assert (batch.rows, batch.elements) == (4, 2 * 2000 * 8)
    assert batch.cut(0, 1)["teacher"]["field 0"].shape == (1, 2)


def test_a_list_of_linked_samples_that_occurs_twice_is_cut_in_both_places():
    graphs = [grid(4), grid(4), grid(4)]
    micro_batch = Batch({"x": torch.ones(3), "graphs": graphs, "again": graphs}).cut(0, 2)
    assert len(micro_batch["graphs"]) == 2 and micro_batch["again"] == micro_batch["graphs"]


def test_a_link_back_to_the_batch_is_never_left_uncut():
    data = {"x": torch.ones(4)}
    data["owner"] = data
    with pytest.raises(CannotSplit, match="owner is a dict"):
        Batch(data).cut(0, 2)


def test_dropping_additions_keeps_links_to_the_users_own_container():
    data = {"x": torch.ones(4)}
    data["owner"] = data
    batch = Batch(data)
    data["added"] = torch.ones(4)
    batch.drop_additions()
    assert list(data) == ["x", "owner"] and data["owner"] is data
