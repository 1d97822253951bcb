import gc
import weakref
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from oomguard.batches import Batch, CannotSplit
from tests.batches.same import assert_same

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    y: torch.Tensor


@dataclass
class Normalising:
    x: torch.Tensor

    def __post_init__(self):
        self.x = self.x / 255
        self.norm = self.x.norm(dim=1)


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Custom:
    def __init__(self, x):
        self.x = x


class CustomSplitter:
    def size(self, batch):
        return len(batch.x)

    def cut(self, batch, start, stop):
        return Custom(batch.x[start:stop])


def sample(index):
    return SimpleNamespace(
        x=torch.randn(7, dtype=torch.float64),
        y=index,
        image=torch.rand(3, 6, 6),
        ragged=torch.randn(index + 9, 7),
        name=f"sample {index}",
        target={"boxes": torch.rand(3, 4), "labels": torch.arange(3)},
    )


def stack(samples, name):
    return default_collate([getattr(one, name) for one in samples])


def each(samples, name):
    return [getattr(one, name) for one in samples]


COLLATORS = {
    "tensor": lambda s: stack(s, "x"),
    "tuple": lambda s: (stack(s, "x"), stack(s, "y")),
    "list": lambda s: [stack(s, "x"), stack(s, "y")],
    "one field": lambda s: [stack(s, "x")],
    "like fields": lambda s: [stack(s, "x"), -stack(s, "x")],
    "triplet": lambda s: [stack(s, "image"), -stack(s, "image"), 2 * stack(s, "image")],
    "views": lambda s: [[stack(s, "image")] * 6, stack(s, "y")],
    "views alone": lambda s: {"views": [stack(s, "image")] * 6},
    "namedtuple": lambda s: Pair(stack(s, "x"), stack(s, "y")),
    "frozen dataclass": lambda s: Frozen(stack(s, "x"), stack(s, "y")),
    "dataclass that computes": lambda s: Normalising(stack(s, "x")),
    "namespace": lambda s: SimpleNamespace(x=stack(s, "x"), y=None),
    "ordered": lambda s: OrderedDict(y=stack(s, "y"), x=stack(s, "x")),
    "user dict": lambda s: UserDict(x=stack(s, "x")),
    "read-only": lambda s: MappingProxyType({"x": stack(s, "x")}),
    "numpy": lambda s: {"x": stack(s, "x").numpy(), "name": np.array(each(s, "name"))},
    "strings": lambda s: each(s, "name"),
    "texts and labels": lambda s: [tuple(each(s, "name")), stack(s, "y")],
    "two lists of texts": lambda s: (each(s, "name"), each(s, "name")),
    "token lists": lambda s: {"input_ids": [[one.y] * 3 for one in s]},
    "collated lists": lambda s: default_collate([{"ids": [one.y] * 7, "y": one.y} for one in s]),
    "dicts": lambda s: [{"x": one.x, "y": one.y} for one in s],
    "pairs": lambda s: [(one.image, torch.tensor(one.y)) for one in s],
    "metadata": lambda s: (stack(s, "x"), [{"path": Path(one.name), "size": (3, 3)} for one in s]),
    "chats": lambda s: {"prompt": [[{"role": "user", "content": one.name}] * 2 for one in s]},
    "nothing for each": lambda s: (stack(s, "x"), [{} for _ in s], [[] for _ in s], [None for _ in s]),
    "objects": lambda s: (stack(s, "x"), [Path(one.name) if one.y else None for one in s]),
    "ragged": lambda s: (each(s, "ragged"), stack(s, "y")),
    "detection": lambda s: (each(s, "image"), each(s, "target")),
    "other targets": lambda s: (each(s, "image"), [{"polygons": one.ragged} for one in s]),
    "zipped detection": lambda s: (tuple(each(s, "image")), tuple(each(s, "target"))),
    "shared": lambda s: {"x": stack(s, "x"), "t": torch.tensor(0.5), "task": "a", "k": 3, "mask": None},
    "positions": lambda s: {"input_ids": stack(s, "x"), "position_ids": torch.arange(7)[None]},
    "unnamed positions": lambda s: (stack(s, "x"), torch.ones(1, 1, 7, 7), stack(s, "y")),
    "own size": lambda s: {"x": stack(s, "x"), "batch_size": len(s)},
    "idle loader": lambda s: {"a": (stack(s, "x"), stack(s, "y")), "b": None},
    "listed idle loader": lambda s: [None, [stack(s, "x"), stack(s, "y")]],
}


@pytest.mark.parametrize("rows", [2, 3, 5])
@pytest.mark.parametrize("kind", COLLATORS)
def test_a_part_is_what_collating_its_samples_gives(kind, rows):
    collate, samples = COLLATORS[kind], [sample(index) for index in range(rows)]
    batch = Batch(collate(samples))
    assert (batch.refusal, batch.rows) == (None, rows)
    assert_same(batch.whole(), collate(samples))
    for start, stop in [(0, 1), (1, rows)]:
        assert_same(batch.cut(start, stop), collate(samples[start:stop]))


def z(*shape):
    return torch.zeros(shape)


AMBIGUOUS = {
    "pixel_values": {"input_ids": z(4, 9), "pixel_values": z(40, 6), "image_grid_thw": z(4, 3)},
    "image_grid_thw": {"input_ids": z(4, 9), "pixel_values": z(4, 6), "image_grid_thw": z(4, 3)},
    "cu_seqlens": {"input_ids": z(1, 9), "position_ids": z(1, 9), "cu_seqlens": z(4)},
    "offsets": {"tokens": z(4), "offsets": z(4)},
    "edge_index": {"x": z(2, 5), "edge_index": z(2, 2)},
    "labels": {"time_major": z(9, 4, 5), "labels": z(4)},
    "bag_label": {"instances": z(9, 5), "coordinates": z(9, 2), "bag_label": z(1)},
    "b[0]": {"a": (z(8, 5), z(8)), "b": (z(3, 5), z(3))},
    "single[0]": {"a": (z(8, 5), z(8)), "single": (z(1, 5), z(1))},
    "last": {"first": z(8, 5), "last": z(1, 5)},
    "batch[1]": [z(8, 5), z(3, 5)],
    "batch may hold 2": [[z(8, 5), z(8)], [z(3, 5), z(3)]],
    "may hold 2 samples": [{"x": z(8, 5), "y": z(8), "task": task} for task in range(2)],
    "answers": {"x": z(3, 5), "answers": ["a", 1, 2.5]},
    "slide_label": {"patches": z(9, 5), "areas": z(9), "slide_label": z(1)},
    "batch may hold 3": [z(3, 6, 6), z(3, 7, 8), z(3, 6, 6)],
    "batch may hold 4": list(z(4, 5)),
    "batch may hold 8": [z(5, 6) for _ in range(8)],
    "views": {"views": [z(2, 5), z(2, 5)], "y": z(2)},
    "state": {"state": ((z(2, 3), z(2, 3)), (z(2, 3), z(2, 3))), "y": z(2)},
    "hidden": {"hidden": (None, None), "y": z(2)},
    "paths": {"crops": z(8, 5), "paths": ["a", "b"]},
    "class_weights": {"x": z(8, 5), "class_weights": z(3)},
    "adjacency": {"x": z(4, 5), "adjacency": z(4, 4).to_sparse()},
    "Custom": (z(4, 5), Custom(z(4))),
    "batch[0] is a Custom": (Custom(z(4)), Custom(z(4))),
    "empty": z(0, 5),
    "no tensor": None,
}


@pytest.mark.parametrize("named", AMBIGUOUS)
def test_an_unclear_layout_is_refused_by_name(named):
    batch = Batch(AMBIGUOUS[named])
    assert batch.rows is None
    assert named in batch.refusal and "split=" in batch.refusal and "batch_dim=" in batch.refusal
    with pytest.raises(CannotSplit) as refusal:
        batch.cut(0, 1)
    assert str(refusal.value) == batch.refusal
    assert batch.describe_sample() == batch.describe()


@pytest.mark.parametrize("batch_dim", [1, [1, 0], [-2, 0], {"x": 1}, {0: 1}])
def test_time_major_inputs_are_cut_by_batch_dim(batch_dim):
    x, y = torch.randn(9, 4, 5), torch.arange(4)
    kind = Pair if batch_dim == {"x": 1} else lambda *fields: fields
    assert_same(Batch(kind(x, y), batch_dim).cut(1, 3), kind(x[:, 1:3], y[1:3]))


def test_batch_dim_marks_shared_fields_even_of_the_batchs_length():
    x, weights, vocabulary = torch.randn(4, 5), torch.rand(4), Custom(z(3))
    data = {"x": x, "shared": {"weights": weights, "vocabulary": vocabulary}}
    assert_same(Batch(data, {"shared": None}).cut(0, 2), {**data, "x": x[:2]})


def test_batch_dim_settles_a_list_of_fields():
    views = [torch.randn(2, 5), torch.randn(2, 5)]
    part = Batch({"views": views, "y": z(2)}, {"views": [0, 0]}).cut(1, 2)
    assert_same(part["views"], [view[1:] for view in views])


@pytest.mark.parametrize(
    ("data", "batch_dim"), [((z(4, 5), z(4)), [0]), (z(4, 5), [0, 0]), (z(4, 5), 2), ([z(4)], {"x": 0})]
)
def test_a_batch_dim_that_does_not_fit_is_refused(data, batch_dim):
    assert Batch(data, batch_dim).rows is None


def test_measuring_and_cutting_need_no_memory(device):
    data = {"x": torch.randn(8, 500), "images": [torch.rand(3, 9, 9) for _ in range(8)]}
    before = device.allocations()
    batch = Batch(data)
    assert len(batch.cut(2, 5)["images"]) == 3 and batch.changed_field() is None
    assert device.allocations() == before


def test_parts_are_views():
    x = torch.randn(4, 5)
    assert Batch({"x": x}).cut(2, 4)["x"].data_ptr() == x[2].data_ptr()


def test_mappings_keep_their_behaviour():
    assert Batch(defaultdict(list, x=z(4))).cut(0, 2)["new"] == []
    part = Batch(AttributeDict(x=z(4))).cut(0, 2)
    part.y = 1
    assert (len(part.x), part["y"]) == (2, 1)


def test_a_step_may_take_the_containers_apart():
    x, targets = torch.randn(4, 5), [{"y": index} for index in range(4)]
    batch = Batch({"x": x, "targets": targets})
    for taken in (batch.data, batch.whole(), batch.cut(0, 4)):
        taken.pop("targets")[0].clear()
        taken["x"] = None
    assert_same(batch.cut(0, 2), {"x": x[:2], "targets": [{"y": 0}, {"y": 1}]})
    assert batch.changed_field() is None


def test_a_splitter_cuts_what_nothing_else_can():
    x = torch.randn(4, 5)
    batch = Batch(Custom(x), split=CustomSplitter())
    assert (batch.rows, batch.elements) == (len(x), x.numel())
    assert_same(batch.cut(1, 3).x, x[1:3])


def test_a_batch_that_the_splitter_does_not_know_can_still_run_whole():
    batch = Batch(z(4), split=CustomSplitter())
    assert batch.rows is None and "AttributeError" in batch.refusal


def test_endless_and_deep_nesting_is_refused():
    loop, deep = {"x": z(4)}, z(4)
    loop["left"] = loop["right"] = loop
    for _ in range(2000):
        deep = {"inner": deep}
    assert Batch(loop).rows is None and Batch(deep).rows is None


@pytest.mark.parametrize("kind", ["detection", "ragged", "views alone", "ordered"])
def test_a_batch_frees_its_tensors_without_a_collection(kind):
    gc.disable()
    try:
        tensor = z(5, 2)
        alive = weakref.ref(tensor)
        Batch({"rest": COLLATORS[kind]([sample(index) for index in range(5)]), "x": tensor}).cut(0, 2)
        del tensor
        assert alive() is None
    finally:
        gc.enable()


def test_descriptions_are_short():
    batch = Batch({"input_ids": z(32, 2048), "labels": z(32)})
    assert batch.describe() == "input_ids 32 x 2048, labels 32"
    assert batch.describe_sample() == "input_ids 1 x 2048, labels 1"
    assert batch.elements == 32 * 2048 + 32
    assert Batch(z(32, 2048)).describe() == "32 x 2048"
    assert Batch(["a", "b"]).describe() == "2 samples"
    assert len(Batch({"k" * 999 + str(n): z(2) for n in range(999)}).describe()) < 200
