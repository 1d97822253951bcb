"""Refuse each allocation of a step on one rank, and compare every rank with the unguarded job."""

import pytest

from tests import tinydevice
from tests.cuda.selection import SLOW_ON_CUDA
from tests.distributed.jobs import Job, sweep, twice_loss, with_penalty

pytestmark = pytest.mark.any_device

SLOW = [SLOW_ON_CUDA, pytest.mark.slow]
BUCKET_VIEWS = {"gradient_as_bucket_view": True}
UNUSED = {"network": {"spare": True}, "wrapping": {"find_unused_parameters": True}}

# The job, and the batch that fails. From the third on, DDP has rebuilt its buckets.
DDP = {
    "plain": (Job(), 2),
    "bucket views, end of a window": (Job(wrapping=BUCKET_VIEWS, window=2, batches=6), 5),
    "start of a window, buffers": (Job(network={"buffers": True}, window=2, batches=6), 4),
    "unused parameters, end of a window": (Job(**UNUSED, window=2, batches=6), 5),
    "tied weights, comm hook": (Job(network={"tied": True}, comm_hook=True), 2),
    "two passes, buffers": (Job(network={"buffers": True}, loss=twice_loss), 2),
    "checkpointing": (Job(options={"remedies": ["checkpointing"]}), 2),
}
ON_CUDA_TOO = ("plain", "bucket views, end of a window", "start of a window, buffers")


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in ON_CUDA_TOO else SLOW) for n in DDP])
def test_ddp_is_exact(on_ranks, name):
    for outcomes in on_ranks(sweep, *DDP[name]):
        assert outcomes.keys() == {"exact"} and outcomes["exact"] > 15


@pytest.mark.parametrize("batch", [0, 1])
def test_ddp_is_exact_or_stops_while_it_sets_itself_up(on_ranks, batch):
    first, second = on_ranks(sweep, Job(batches=3), batch)

    assert first == second and first["exact"] > 20
    assert first.keys() <= {"exact", "one-time rebuild of its buckets"}


@pytest.mark.parametrize(
    ("job", "batch", "stride"),
    [
        (Job("fsdp", batches=2), 1, 1 if tinydevice.DEVICE == "cuda" else 3),  # One full sweep is enough.
        pytest.param(Job("fsdp", batches=1), 0, 3, marks=SLOW),
        pytest.param(
            Job("fsdp", batches=2, window=2, loss=with_penalty, wrapping={"reshard_after_forward": False}),
            1,
            3,
            marks=SLOW,
        ),
    ],
)
def test_fsdp_is_exact(on_ranks, job, batch, stride):
    for outcomes in on_ranks(sweep, job, batch, stride):
        assert outcomes.keys() == {"exact"} and outcomes["exact"] > 10
