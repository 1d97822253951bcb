"""FSDP2's votes, on more ranks than two."""

import math
import multiprocessing
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch.distributed as dist

from oomguard.distributed import fsdp
from tests.distributed.jobs import Job, Refusal, assert_same
from tests.distributed.workers import Workers, process_group


class Counting:
    """Counts the messages that go through a gloo backend."""

    def __init__(self, backend):
        self._backend, self.calls = backend, Counter()

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self._backend, name)


def count_and_recover():
    """Returns the messages of a healthy step, and the OOMs of a run whose last rank fails."""
    with process_group():
        job, backend, steps = Job("fsdp", batches=2), Counting(fsdp._side_group(dist.group.WORLD)), []
        expected, _ = job.run(guarded=False)

        @contextmanager
        def counting(index):
            backend.calls.clear()
            yield
            steps.append(dict(backend.calls))

        with mock.patch.object(fsdp, "_side_group", return_value=backend):
            job.run(guarded=True, around=counting)
        result, guard = job.run(guarded=True, around=Refusal(1, 12, rank=dist.get_world_size() - 1))
        assert_same(result, expected)
        return steps[-1], guard.stats.ooms


def largest_among_three():
    with process_group() as rank:
        three = dist.new_group([0, 1, 2])
        if rank == 3:
            return None
        with (
            mock.patch.object(fsdp, "_side_group", return_value=three),
            mock.patch.object(dist, "get_world_size", return_value=3),
        ):
            return fsdp.Maxima(3).over_ranks([rank == 0, rank == 1, rank == 2], None)


@pytest.mark.slow
@pytest.mark.usefixtures("device")
def test_a_vote_takes_one_message_for_each_doubling_of_the_ranks(on_ranks, tmp_path):
    (tmp_path / "four").mkdir()
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])  # Imports once for all four.
    four = Workers(4, "forkserver")
    try:
        results = {2: on_ranks(count_and_recover), 4: four.call(tmp_path / "four", count_and_recover, (), {})}
        assert four.call(tmp_path / "four", largest_among_three, (), {})[:3] == [[1, 1, 1]] * 3
    finally:
        four.close()

    for ranks, each in results.items():
        messages = 11 * math.log2(ranks)  # Three layers, and a root with no parameters of its own.
        assert each == [({"send": messages, "recv": messages}, 1)] * ranks
