from contextlib import nullcontext

import numpy as np
import pytest
import torch

from oomguard.batches import Batch, cloned, detached, tensors, to_device
from oomguard.tensors import sampled
from tests.batches.same import assert_same
from tests.batches.test_cutting import COLLATORS, Custom, CustomSplitter, sample
from tests.batches.test_linked_objects import calls_made_by

WRITES = {
    "scale": lambda x: x.__imul__(2),
    "negate": lambda x: x.__imul__(-1),
    "one element": lambda x: x.__setitem__((1, 1), 7),
    "swap rows": lambda x: x.__setitem__([0, 1], x[[1, 0]]),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("width", [5, 5000])
@pytest.mark.parametrize("kind", ["versioned", "inference", "numpy"])
def test_a_write_through_a_part_is_noticed(kind, width, write):
    with torch.inference_mode() if kind == "inference" else nullcontext():
        x = torch.randn(width, 4).T
        x[3, 0] = torch.nan
        batch = Batch({"y": torch.arange(4), "inputs": {"x": x.numpy() if kind == "numpy" else x}})
        assert batch.changed_field() is None
        WRITES[write](batch.cut(0, 2)["inputs"]["x"])
        assert batch.changed_field() == "inputs.x"


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.int64, torch.complex128])
def test_inference_tensors_of_any_dtype_are_watched(dtype):
    with torch.inference_mode():
        x = torch.zeros(4, 500, dtype=dtype)
        odd = (torch.eye(3).to_sparse(), torch.ones(2, device="meta"), np.array([None, "a"]), x[0, 0].clone())
        batch = Batch({"odd": odd, "x": x})
        assert batch.changed_field() is None
        x[1, 1] = 1
        assert batch.changed_field() == "x"


@pytest.mark.parametrize("change", [lambda b: b.x.add_(1), lambda b: setattr(b, "x", b.x + 1)])
def test_a_change_inside_a_users_own_object_is_noticed(change):
    batch = Batch(Custom(torch.zeros(4)), split=CustomSplitter())
    assert batch.changed_field() is None
    change(batch.data)
    assert batch.changed_field() == "x"


@pytest.mark.parametrize("kind", COLLATORS)
def test_copies_keep_the_structure(kind):
    data = COLLATORS[kind]([sample(index) for index in range(3)])
    copy = cloned(data)
    assert_same(copy, data)
    assert_same(detached(data), data)
    assert not {t.data_ptr() for t in tensors(copy)} & {t.data_ptr() for t in tensors(data)}
    assert to_device(data, "cpu") is data
    moved = to_device(data, "meta")
    assert type(moved) is type(data)
    assert [(t.shape, t.is_meta) for t in tensors(moved)] == [(t.shape, True) for t in tensors(data)]
    assert not any(t.is_meta for t in tensors(data))


def test_copies_reach_into_a_users_own_object():
    data = Custom([torch.ones(3, requires_grad=True) * 2])
    cloned(data).x[0].detach().zero_()
    assert not detached(data).x[0].requires_grad
    assert to_device(data, "meta").x[0].is_meta
    assert data.x[0].requires_grad and data.x[0].all()


def test_an_objects_own_to_method_moves_a_copy():
    class Movable(Custom):
        def to(self, device):
            self.x, self.moved = self.x.to(device), True

    data = Movable(torch.ones(3))
    assert to_device(data, "meta").moved and not data.x.is_meta


def test_a_checksum_does_not_copy_the_batch(device):
    with torch.inference_mode():
        x = torch.randn(8, 3, 64, 64)
        assert 0 < device.needed_by(lambda: Batch(x).changed_field()) < x.nbytes / 20


def batch_encoding(**fields):
    return pytest.importorskip("transformers").BatchEncoding(fields)


FLAT = {
    "tensor": lambda x, y: x,
    "tuple": lambda x, y: (x, y),
    "list": lambda x, y: [x, y],
    "dict": lambda x, y: {"x": x, "y": y},
    "BatchEncoding": lambda x, y: batch_encoding(x=x, y=y),
}


@pytest.mark.parametrize("kind", FLAT)
def test_a_flat_batch_of_a_known_shape_is_recorded_in_three_calls(kind):
    x, y = torch.randn(4, 5), torch.arange(4)
    data = FLAT[kind](x, y)
    first = Batch(data)
    assert calls_made_by(Batch, data) == 3
    batch = Batch(data)
    assert (batch.rows, batch.elements) == (4, first.elements)
    if kind not in ("tensor", "tuple"):
        data[0 if kind == "list" else "x"] = x + 1
        batch.drop_additions()
        assert_same(data, FLAT[kind](x, y))
    assert_same(batch.cut(1, 3), FLAT[kind](x[1:3], y[1:3]))
    x.add_(1)
    assert batch.changed_field() == first.changed_field() is not None


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T,
    "with gaps": lambda x: x[:, 100:400],
    "expanded": lambda x: x[:1].expand(512, 512),
}


@pytest.mark.parametrize("any_layout", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sampling_does_not_copy_the_tensor(device, layout, any_layout):
    x = LAYOUTS[layout](torch.randn(512, 512))
    assert device.needed_by(lambda: sampled(x, 64, any_layout)) < x.nbytes / 100
    assert 60 <= len(sampled(x, 64, any_layout)) <= 70
    assert torch.equal(sampled(x, 64, any_layout=True), sampled(x.contiguous(), 64))
