"""What the released commits stored still loads. `write.py` made the files."""

import json
import tarfile
from pathlib import Path

import pytest
import torch

import oomguard
from tests import runs
from tests.stored.set_ups import FRAMEWORKS, ROWS, Run

STORED = Path(__file__).parent
VERSIONS = {"d486b32": 1, "5703e21": 2}  # Of the guard's state.
# Each run stopped inside an accumulation window. A "-pending" one stopped in the window's optimizer step.
STOPS = [(release, framework, "") for release in VERSIONS for framework in FRAMEWORKS]
STOPS += [("5703e21", framework, "-pending") for framework in FRAMEWORKS]
BUILDS = [oomguard.OOMGuard, lambda: oomguard.Guard(runs.network())]
# By framework, the way from a checkpoint's path to the guard's state in it.
GUARD_STATES = {
    "plain": lambda path: load(path)["guard"],
    "lightning": lambda path: load(path)["callbacks"]["OOMGuard"],
    "accelerate": lambda path: load(path / "oomguard.pt")["guard"],
    "transformers": lambda path: load(path / "oomguard.pt"),
}
# The same for its gradients. The Trainer's has none, since a resumed run repeats the whole window.
RECORDS = {
    "plain": lambda path: load(path),
    "lightning": lambda path: load(path)["oomguard"],
    "accelerate": lambda path: load(path / "oomguard.pt"),
}


def load(path):
    return torch.load(path, weights_only=True)


def unpacked(release, name, folder):
    with tarfile.open(STORED / release / "checkpoints.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    (checkpoint,) = (folder / name).iterdir()
    return checkpoint


def loaded_and_stored_again(release, build):
    """Return the stored state, a guard that has loaded it, and one that has loaded that guard's."""
    stored = json.loads((STORED / release / "state.json").read_text())
    first, second = build(), build()
    first.load_state_dict(stored)
    second.load_state_dict(first.state_dict())
    return stored, first, second


@pytest.mark.parametrize("build", BUILDS)
def test_a_state_of_format_1_loads_whole(build):
    stored, *guards = loaded_and_stored_again("d486b32", build)

    for guard in guards:
        stats = guard.stats
        assert (stats.ooms, stats.skipped_batches, stats.micro_batch_size) == (6, 1, 4)
        assert (stats.remedies, stats.verdict, stats.exact) == (("split",), "inexact", False)
        assert list(stats.caveats) == stored["stats"]["inexact"] and len(stats.caveats) == 2
        assert guard.state_dict()["remedies"] == stored["remedies"]


@pytest.mark.parametrize("build", BUILDS)
def test_a_state_of_format_2_loads_whole(build):
    stored, *guards = loaded_and_stored_again("5703e21", build)

    for guard in guards:
        stats = guard.stats
        assert (stats.ooms, stats.skipped_batches, stats.micro_batch_size) == (11, 1, 4)
        assert (stats.remedies, stats.verdict, stats.exact) == (("split",), "inexact", False)
        assert list(stats.caveats) == [caveat["text"] for caveat in stored["stats"]["caveats"]]
        assert stats.caveat_codes == ("uncoded",) * 3
        assert guard.state_dict()["remedies"] == stored["remedies"]


@pytest.mark.parametrize(("ending", "unstepped"), [("", None), ("-pending", 0)])
@pytest.mark.parametrize("framework", list(RECORDS))
def test_the_checkpoints_hold_gradients_and_a_pending_step(tmp_path, framework, ending, unstepped):
    record = RECORDS[framework](unpacked("5703e21", framework + ending, tmp_path))

    assert len(record["gradients"]) == 2 and record["unstepped"] == unstepped


@pytest.mark.parametrize(("release", "framework", "ending"), STOPS)
def test_a_last_checkpoint_resumes_to_the_same_weights(tmp_path, caplog, release, framework, ending):
    checkpoint = unpacked(release, framework + ending, tmp_path)
    assert oomguard.last_checkpoint(checkpoint.parent) == str(checkpoint)
    stored = GUARD_STATES[framework](checkpoint)
    unlimited = Run(tmp_path / "unlimited")
    expected = getattr(unlimited, framework)()
    resumed = Run(tmp_path / "resumed", {}, checkpoint=str(checkpoint))

    runs.assert_same_weights(getattr(resumed, framework)(), expected)

    assert stored["version"] == VERSIONS[release]
    assert resumed.guard.stats.ooms == stored["stats"]["ooms"] > 1
    assert resumed.guard.stats.exact and not runs.warnings_in(caplog)
    assert resumed.sizes[0] < ROWS, "It should begin at the size that it had learned."
    assert sum(resumed.sizes) < sum(unlimited.sizes), "It should not start over."
