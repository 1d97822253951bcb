"""The public names stay for good, so each is listed here and documented."""

from pathlib import Path

import pytest

import oomguard
from tests.integrations import trainers
from tests.runs import network

REFERENCE = Path(__file__).parents[2] / "docs/reference.md"
GUARDS = {"AccelerateGuard", "FabricGuard", "Guard", "HostMemoryGuard", "OOMGuard", "guard_trainer"}
TYPES = {"Diagnosis", "OutOfRemedies", "Splitter", "Stats", "TrainerGuard"}
HELPERS = {"freest_devices", "is_oom", "last_checkpoint", "offload", "testing", "watch_host_memory"}


def test_there_are_no_others():
    assert set(oomguard.__all__) == GUARDS | TYPES | HELPERS


@pytest.mark.parametrize("name", dir(oomguard))
def test_each_exists_and_is_documented(name):
    assert getattr(oomguard, name)
    assert f"`{name}" in REFERENCE.read_text()


def test_the_types_are_those_that_users_receive(tmp_path):
    trainer = trainers.trainer_for(trainers.llama(), [], tmp_path)

    assert isinstance(oomguard.guard_trainer(trainer), oomguard.TrainerGuard)
    assert isinstance(oomguard.Guard(network()).stats, oomguard.Stats)
    assert isinstance(oomguard.OutOfRemedies("").diagnosis, oomguard.Diagnosis)
