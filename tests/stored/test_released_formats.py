"""What the released commit d486b32 stored still loads. `write.py` made the files."""

import json
import tarfile
from pathlib import Path

import pytest
import torch

import oomguard
from tests import runs
from tests.stored.set_ups import FRAMEWORKS, ROWS, Run

RELEASE = Path(__file__).with_name("d486b32")
# By framework, the way from a checkpoint's path to the guard's state in it.
GUARD_STATES = {
    "plain": lambda path: load(path)["guard"],
    "lightning": lambda path: load(path)["callbacks"]["OOMGuard"],
    "accelerate": lambda path: load(path / "oomguard.pt")["guard"],
    "transformers": lambda path: load(path / "oomguard.pt"),
}


def load(path):
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize("build", [oomguard.OOMGuard, lambda: oomguard.Guard(runs.network())])
def test_a_state_loads_whole_and_survives_being_stored_again(build):
    stored = json.loads((RELEASE / "state.json").read_text())
    first, second = build(), build()

    first.load_state_dict(stored)
    second.load_state_dict(first.state_dict())

    for guard in (first, second):
        stats = guard.stats
        assert (stats.ooms, stats.skipped_batches, stats.micro_batch_size) == (6, 1, 4)
        assert (stats.remedies, stats.verdict, stats.exact) == (("split",), "inexact", False)
        assert list(stats.caveats) == stored["stats"]["inexact"] and len(stats.caveats) == 2
        assert guard.state_dict()["remedies"] == stored["remedies"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_last_checkpoint_resumes_to_the_weights_of_a_run_without_a_limit(tmp_path, caplog, framework):
    with tarfile.open(RELEASE / "checkpoints.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (checkpoint,) = (tmp_path / framework).iterdir()
    assert oomguard.last_checkpoint(tmp_path / framework) == str(checkpoint)
    stored = GUARD_STATES[framework](checkpoint)
    unlimited = Run(tmp_path / "unlimited")
    expected = getattr(unlimited, framework)()
    resumed = Run(tmp_path / "resumed", {}, checkpoint=str(checkpoint))

    runs.assert_same_weights(getattr(resumed, framework)(), expected)

    assert stored["version"] == 1 and resumed.guard.stats.ooms == stored["stats"]["ooms"] > 1
    assert resumed.guard.stats.exact and not runs.warnings_in(caplog)
    assert resumed.sizes[0] < ROWS, "It should begin at the size that it had learned."
    assert sum(resumed.sizes) < sum(unlimited.sizes), "It should not start over."
