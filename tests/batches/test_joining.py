import numpy as np
import pytest
import torch

from oomguard.batches import CannotSplit, join, weighted_mean
from tests.batches.same import assert_same


def in_parts(step, sizes):
    """The joined outputs, the whole batch's output, and the doubts."""
    x, doubts = torch.randn(sum(sizes), 6, dtype=torch.float64), []
    return join([step(part) for part in x.split(sizes)], sizes, doubt=doubts.append), step(x), doubts


PLAIN = {
    "rows": lambda x: x * 2,
    "numpy": lambda x: x.numpy(),
    "loss and logits": lambda x: {"loss": x.mean(), "logits": x, "task": "a", "aux": None, "flag": True},
    "count": lambda x: {"correct": (x > 0).sum(), "n": len(x), "batch_idx": 7},
    "numbers": lambda x: x[:, 0].tolist(),
    "strings": lambda x: [str(row) for row in x.tolist()],
    "tuple of strings": lambda x: {"names": tuple(str(row) for row in x.tolist())},
    "token lists": lambda x: [row[row > 0].tolist() for row in x],
    "layers": lambda x: (x, x + 1),
    "nested layers": lambda x: ((x, x + 1), (x + 2, x + 3)),
    "detections": lambda x: [{"boxes": row[row > 0][:, None], "scores": row[row > 0]} for row in x],
    "list of rows": lambda x: list(x),
    "named by torch": lambda x: x.max(dim=1),
    "shared list": lambda x: {"x": x, "names": list("abcdefg")},
}
# Only parts of different sizes show that these follow the samples.
UNCLEAR_IN_EVEN_PARTS = {
    "flattened": lambda x: x.reshape(-1, 1),
    "time-major": lambda x: x.T[:5, :, None],
    "list of layers": lambda x: [x, x + 1],
    "shared": lambda x: torch.arange(8.0),
    "flattened list": lambda x: x.flatten().tolist(),
}


@pytest.mark.parametrize("sizes", [[2, 2], [3, 2], [2, 1], [1, 1, 1]], ids=str)
@pytest.mark.parametrize("kind", PLAIN)
def test_plain_outputs_are_the_whole_batchs_without_a_doubt(kind, sizes):
    joined, whole, doubts = in_parts(PLAIN[kind], sizes)
    assert_same(joined, whole)
    assert not doubts


@pytest.mark.parametrize("sizes", [[2, 2], [3, 2], [2, 1], [1, 1, 1]], ids=str)
@pytest.mark.parametrize("kind", UNCLEAR_IN_EVEN_PARTS)
def test_other_layouts_are_joined_and_doubted_only_in_even_parts(kind, sizes):
    joined, whole, doubts = in_parts(UNCLEAR_IN_EVEN_PARTS[kind], sizes)
    assert_same(joined, whole)
    assert len(set(sizes)) == 1 or not doubts


@pytest.mark.parametrize("sizes", [[2, 1], [1, 3], [2, 2, 1]], ids=str)
@pytest.mark.parametrize(
    "step", [lambda x: x[:, :1].squeeze(), lambda x: x.squeeze(), lambda x: x.T.squeeze(), lambda x: x[x > 0]]
)
def test_squeezed_and_selected_outputs(step, sizes):
    joined, whole, _ = in_parts(step, sizes)
    assert_same(joined, whole)


def test_predictions_that_every_part_squeezed_are_not_averaged():
    joined, whole, doubts = in_parts(lambda x: {"preds": x[:, 0].squeeze()}, [1, 1, 1])
    assert_same(joined, whole)
    assert "preds" in doubts[0]


@pytest.mark.parametrize(
    ("step", "sizes"),
    [
        (lambda x: torch.cat([x, -x]), [3, 2]),
        (lambda x: (x > 0).nonzero(), [6, 5]),
        (lambda x: [x.mean(), x.sum()], [2, 2]),
        (lambda x: tuple(x[:, 0].tolist()), [3, 3]),
        (lambda x: tuple(x[:, 0].tolist()), [8, 8]),
        (lambda x: [1] * x.numel(), [2, 2]),
        (lambda x: [{"logits": x * layer} for layer in range(5)], [5, 5]),
    ],
)
def test_a_join_that_may_be_wrong_is_doubted(step, sizes):
    assert "field" in in_parts(lambda x: {"field": step(x)}, sizes)[2][0]


def test_flattened_time_major_outputs_are_doubted():
    doubts = []
    join([torch.ones(35 * 3, 8), torch.ones(35 * 2, 8)], [3, 2], 1, doubts.append)
    assert "35 rows for each sample" in doubts[0]


def test_a_part_with_no_detections():
    boxes = torch.rand(3, 4)
    assert_same(join([torch.empty(0), boxes, boxes[:0]], [2, 2, 1]), boxes)


@pytest.mark.parametrize("batch_dim", [1, [1, 0], {"x": 1}])
def test_batch_dim_says_where_the_samples_of_a_square_output_are(batch_dim):
    states, labels = torch.randn(2, 4, 5), torch.arange(4)
    parts = list(zip(states.chunk(2, dim=1), labels.chunk(2), strict=True))
    assert_same(join(parts, [2, 2], batch_dim), (states, labels))


def test_a_part_with_no_targets_is_left_out_of_a_mean():
    doubts, losses = [], torch.tensor([1.0, torch.nan, 4.0])
    joined = join([{"loss": loss} for loss in losses], [2, 2, 1], doubt=doubts.append)
    assert joined["loss"] == pytest.approx((2 * 1.0 + 4.0) / 3)
    assert "loss" in doubts[0] and "NaN" in doubts[0]
    assert join([losses[1], losses[1]], [1, 2]).isnan()


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("k", [5, 5], 5),
        ("k", [2, 2], 4),
        ("max_length", [3, 4], 7),
        ("loss_sum", [1.0, 3.0], 4.0),
        ("std", [1.0, 3.0], 2.0),
        ("num_tokens", [5.0, 3.0], 8.0),
        ("tokens_per_second", [1.5, 2.5], 2.0),
        ("seq_len", [3, 4], 7),
    ],
)
def test_a_number_that_could_mean_something_else_is_doubted(name, values, expected):
    doubts = []
    assert join([{name: value} for value in values], [2, 2], doubt=doubts.append) == {name: expected}
    assert name in doubts[0]


@pytest.mark.parametrize(
    ("parts", "sizes"),
    [
        ([torch.ones(2, 5), torch.ones(2, 7)], [2, 2]),
        ([torch.ones(3, 5), torch.ones(2, 7)], [3, 2]),
        ([torch.ones(3, 3), torch.ones(2, 2)], [3, 2]),
        ([torch.ones(2, 5), torch.ones(7)], [2, 1]),
        ([torch.ones(2), None], [2, 2]),
        (["a", "b"], [2, 2]),
        ([True, False], [2, 2]),
        ([object(), object()], [2, 2]),
        ([{"a": 1}, {}], [2, 2]),
    ],
)
def test_outputs_with_no_sound_join_are_refused_by_name(parts, sizes):
    with pytest.raises(CannotSplit, match="generated"):
        join([{"generated": part} for part in parts], sizes)


@pytest.mark.parametrize(
    "kind", [float, np.float32, torch.tensor, lambda v: torch.tensor(v, dtype=torch.float16)]
)
def test_a_weighted_mean_keeps_its_type(kind):
    assert_same(weighted_mean([kind(40000.0), kind(20000.0)], [3, 1]), kind(35000.0))


def test_a_weighted_mean_of_integers_is_not_rounded():
    assert weighted_mean([torch.tensor(1), 2], [1, 1]) == weighted_mean([1, 2], [1, 1]) == 1.5
