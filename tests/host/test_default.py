"""The watch that every guard has by default. The cgroup's files follow what this process really holds."""

import random

import pytest
import torch

from oomguard import Guard, OutOfRemedies
from oomguard.diagnostics import host_limits
from oomguard.diagnostics.processes import give_back, measure_holders
from tests.effort import slow_except
from tests.host.parts import MIB, Hoarder

LIMIT = 4000  # MiB. The reserve is 120 of them.


class Job:
    """A loop in a cgroup that is `full` to that share when it starts."""

    def __init__(self, cgroups, full):
        give_back(room=2**40)
        self.cgroups, self.model, self.others = cgroups, Hoarder(), int(full * LIMIT)
        self.guard = Guard(self.model, torch.optim.SGD(self.model.parameters(), 0.1))
        cgroups.join("/job")

    @property
    def used(self):
        return self.others + sum(one.nbytes for one in self.model.outputs) // MIB

    def train(self, steps, each=lambda step: None):
        for step in range(steps):
            each(step)
            assert self.used < LIMIT, "The kernel would have killed it."
            self.cgroups.set("job", limit=LIMIT, anon=self.used)
            self.guard.backward(lambda batch: self.model(batch).sum(), torch.ones(1, 2))
            self.guard.step()


@pytest.fixture(autouse=True)
def _steps_take_their_time(monkeypatch):
    monkeypatch.setattr(host_limits, "_LONGEST_PAUSE", 0)


@pytest.mark.parametrize("per_step", slow_except([40], [1, 8, 40]))
def test_a_leak_gets_a_warning_and_a_checkpoint(cgroups, lines, per_step):
    job = Job(cgroups, 0.87)

    with pytest.raises(OutOfRemedies, match="before host memory runs out") as stop:
        job.train(1000, lambda step: job.model.keep(per_step * MIB))

    assert job.used > 0.95 * LIMIT and stop.value.diagnosis.cause == "leak" and "outputs" in lines()[0]
    assert torch.load(stop.value.checkpoint)["batches_done"] == len(job.model.outputs) - 1


@pytest.mark.slow
def test_a_long_run_near_its_limit_is_left_alone(cgroups, lines):
    job, draws = Job(cgroups, 0.98), random.Random(0)

    job.train(3000, lambda step: setattr(job, "others", int(LIMIT * draws.uniform(0.97, 0.99))))

    assert not lines()


@pytest.mark.slow
@pytest.mark.parametrize("is_emptied", [False, True], ids=["a cache", "a shuffle buffer"])
def test_a_run_that_fills_something_and_levels_off_is_left_alone(cgroups, lines, is_emptied):
    def fill(step):
        if is_emptied and step % 500 == 0:
            job.model.outputs.clear()
        if job.used < 0.93 * LIMIT:
            job.model.keep(4 * MIB)

    job = Job(cgroups, 0.83)
    job.train(2000, fill)

    assert job.used >= 0.93 * LIMIT and not lines()


def test_a_neighbour_that_fills_the_machine_stops_nothing(cgroups, lines):
    def grow(step):
        job.others = min(job.others + 4, int(0.99 * LIMIT))
        if step % 100 == 0:
            job.model.keep(MIB)

    job, before = Job(cgroups, 0.6), measure_holders().total
    job.train(1000, grow)

    assert measure_holders().total - before < 50 * MIB
    assert ["The growth is in other processes" in line for line in lines()] == [True]
