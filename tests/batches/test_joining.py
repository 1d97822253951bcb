"""The outputs of micro-batches are joined into the whole batch's, or the guard says that they are not."""

import numpy as np
import pytest
import torch

from oomguard import OutOfRemedies
from tests.batches.same import assert_same, run_split

OUTPUTS = {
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
    "flattened": lambda x: x.reshape(-1, 1),
    "time-major": lambda x: x.T[:5, :, None],
    "list of layers": lambda x: [x, x + 1],
    "shared": lambda x: torch.arange(8.0),
    "flattened list": lambda x: x.flatten().tolist(),
    "squeezed column": lambda x: x[:, :1].squeeze(),
    "squeezed": lambda x: x.squeeze(),
    "squeezed time-major": lambda x: x.T.squeeze(),
    "selected": lambda x: x[x > 0],
    "shapeless when empty": lambda x: x[x[:, 0] > 0] if (x[:, 0] > 0).any() else torch.empty(0).double(),
    "list of numbers": lambda x: [x.mean(), x.sum()],
    "tuple of samples": lambda x: tuple(x[:, 0].tolist()),
    "dict for each layer": lambda x: [{"logits": x * layer} for layer in range(5)],
    "names that mislead": lambda x: {"k": 2, "loss_sum": x.mean(), "mean": x.sum(), "num_tokens": x.max()},
    "sum for each class": lambda x: x.sum(0),
    "numpy number": lambda x: np.float32(x.sum().item()),
}
CUTS = [(4, 2), (5, 3), (3, 2), (3, 1), (12, 6)]


@pytest.mark.parametrize(("rows", "size"), CUTS)
@pytest.mark.parametrize("kind", OUTPUTS)
def test_an_output_is_the_whole_batchs(kind, rows, size):
    x = torch.randn(rows, 6, dtype=torch.float64)

    joined, stats = run_split(OUTPUTS[kind], x, size)

    assert_same(joined, OUTPUTS[kind](x))
    assert stats.caveats == ()


@pytest.mark.parametrize(
    "step",
    [lambda x: torch.cat([x, -x]), lambda x: (x > 0).nonzero(), lambda x: x.T.flatten(), lambda x: x.std()],
)
def test_a_join_that_is_wrong_is_named(step):
    _, stats = run_split(lambda x: {"field": step(x)}, torch.randn(8, 6), 4)

    assert stats.caveat_codes == ("split_differs",) and "`field`" in stats.caveats[0]


@pytest.mark.parametrize("batch_dim", [1, [1, 0]])
def test_a_square_output_with_its_samples_in_the_second_dimension(batch_dim):
    states = torch.randn(4, 4, 5)
    batch = (states, torch.arange(4)) if isinstance(batch_dim, list) else (states,)

    assert_same(run_split(lambda part: part, batch, 2, batch_dim=batch_dim)[0], batch)


@pytest.mark.parametrize(
    "step",
    [
        lambda ids: torch.ones(len(ids), int(ids.max())),
        lambda ids: torch.ones(len(ids), len(ids)),
        lambda ids: ids if ids[0] == 0 else None,
        lambda ids: str(ids[0]),
        lambda ids: object(),
        lambda ids: {"a": 1} if ids[0] == 0 else {},
    ],
)
def test_outputs_with_no_sound_join_are_refused_by_name(step):
    with pytest.raises(OutOfRemedies, match="generated"):
        run_split(lambda ids: {"generated": step(ids)}, torch.arange(5), 3)


@pytest.mark.parametrize("kind", [float, np.float32, torch.Tensor.float, torch.Tensor.half])
def test_a_mean_keeps_its_type(kind):
    x = torch.tensor([40000.0, 40000.0, 40000.0, 20000.0, 35000.0])

    assert_same(run_split(lambda part: kind(part.mean()), x, 3)[0], kind(x.mean()))
