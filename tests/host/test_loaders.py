import multiprocessing
import os
import resource
import signal

import pytest
import torch
from torch.utils.data import DataLoader

from oomguard import watch_host_memory
from oomguard.diagnostics.workers import explain_loader_failure


class Failing:
    def __init__(self, fail):
        self.fail, self.may_fail = fail, multiprocessing.get_context("fork").Semaphore(0)

    def __len__(self):
        return 1

    def __getitem__(self, index):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        self.may_fail.acquire()  # Or torch's signal handler might raise while the iterator is being made.
        return self.fail()


def loader_that(fail):
    return DataLoader(Failing(fail), num_workers=1, prefetch_factor=3, multiprocessing_context="fork")


def error_of(loader):
    batches = iter(loader)
    with pytest.raises((RuntimeError, MemoryError, ZeroDivisionError)) as caught:
        loader.dataset.may_fail.release()
        next(batches)
    batches._shutdown_workers()  # Left to the garbage collector, this takes five seconds.
    return caught.value


def die_of(number):
    return lambda: os.kill(os.getpid(), number)


def outgrow_shared_memory():
    """With a cap on this worker's file sizes, torch fails where it does when /dev/shm is full."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    return torch.ones(2**16)


@pytest.mark.parametrize(
    ("fail", "words"),
    [
        (die_of(signal.SIGBUS), "shared memory is full"),
        (die_of(signal.SIGKILL), "was killed (SIGKILL)"),
        (outgrow_shared_memory, "ran out of shared memory"),
        (lambda: bytearray(2**60), "ran out of host memory"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), "ran out of host memory"),
    ],
)
def test_a_workers_death_is_explained_once_and_left_unchanged(lines, fail, words):
    loader = loader_that(fail)
    error = error_of(loader)
    before = (error.args, dict(vars(error)), error.__cause__)
    wrapper = RuntimeError("training failed")
    wrapper.__cause__ = error

    assert all(explain_loader_failure(one, [loader, range(3)]) for one in (error, error, wrapper))
    assert (error.args, vars(error), error.__cause__) == before
    [line] = lines()
    assert words in line
    assert "num_workers=1 and prefetch_factor=3" in line
    assert "/dev/shm has" in line


@pytest.mark.parametrize("fail", [lambda: 1 / 0, die_of(signal.SIGSEGV), lambda: os._exit(3)])
def test_other_failures_of_a_worker_are_not_laid_to_memory(lines, fail):
    assert not explain_loader_failure(error_of(loader_that(fail)))
    assert lines() == []


def test_the_main_process_running_out_is_not_laid_to_a_worker():
    with pytest.raises(RuntimeError, match="allocate") as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert not explain_loader_failure(caught.value)


def test_a_death_that_torch_cannot_name_is_explained_with_that_doubt(lines):
    assert explain_loader_failure(RuntimeError("DataLoader worker (pid(s) 12, 13) exited unexpectedly"))
    assert "without a reason" in lines()[0]


def test_a_watched_block_finds_the_loader_and_lets_the_error_through(lines):
    loader = loader_that(die_of(signal.SIGBUS))
    with pytest.raises(RuntimeError, match="DataLoader worker"), watch_host_memory():
        batches = iter(loader)
        loader.dataset.may_fail.release()
        next(batches)
    batches._shutdown_workers()
    assert any("num_workers=1 and prefetch_factor=3" in line for line in lines())
