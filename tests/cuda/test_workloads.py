"""What splitting cannot save trains with default options, in a share of the memory that it needs."""

import pytest
import torch

from tests import runs
from tests.remedies import workloads

pytestmark = [pytest.mark.cuda, pytest.mark.emulated, pytest.mark.usefixtures("device")]


@pytest.mark.parametrize(
    ("build", "share", "atol"),
    [
        (workloads.resnet, 1 / 5, 0),
        (workloads.llama, 1 / 10, 1e-6),
        (workloads.two_towers, 1 / 20, 1e-12),
        (workloads.adamw, 2 / 5, 0),
    ],
)
def test_it_dies_unguarded_and_is_exact_with_the_guard(build, share, atol):
    workload = build()
    with pytest.raises(torch.OutOfMemoryError):
        workload.train(2, limit=workload.share(share))

    guarded = workload.train(2, guard={}, limit=workload.share(share))

    guarded.assert_same_as(workload.train(2), rtol=atol, atol=atol)
    assert guarded.guard.stats.ooms and guarded.guard.stats.verdict == "exact"


def test_offloading_does_not_leave_the_head_in_its_smallest_chunks(caplog):
    workload = workloads.llama(hidden=16, layers=4, tokens=128)
    guarded = workload.train(3, guard={"remedies": ["chunking", "offload"]}, limit=workload.share(0.2))

    guarded.assert_same_as(workload.train(3), rtol=1e-6, atol=1e-6)
    assert guarded.guard.stats.ooms and guarded.guard.stats.remedies == ("chunking", "offload")
    assert "(up to 16 chunks) and its activations offloaded" in " ".join(runs.warnings_in(caplog))
