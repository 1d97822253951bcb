"""Real gloo processes on loopback, which many tests share because they take seconds to start."""

import gc
import itertools
import multiprocessing
import os
import sys
import traceback
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests import tinydevice

TIMEOUT = 240
_place = {}
_groups_made = itertools.count()


class Workers:
    def __init__(self, count, start_method="spawn"):
        self._count, self._start_method, self._processes, self._pipes = count, start_method, [], []
        self._calls = itertools.count()

    def call(self, directory, function, args, kwargs):
        if not self._processes:
            self._start()
        prefix = str(directory / f"store-{next(self._calls)}")
        for pipe in self._pipes:
            pipe.send((prefix, function, args, kwargs))
        answers = [pipe.recv() if pipe.poll(TIMEOUT) else (False, "hung") for pipe in self._pipes]
        failures = [f"rank {rank}: {value}" for rank, (passed, value) in enumerate(answers) if not passed]
        if failures and all("cannot protect FSDP2 on torch" in failure for failure in failures):
            pytest.skip("FSDP2 needs a later torch")
        if failures:
            self.close()
            raise AssertionError("\n".join(failures))
        return [value for _, value in answers]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context(self._start_method)
        for rank in range(self._count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self._count, theirs), daemon=True)
            process.start()
            self._processes.append(process)
            self._pipes.append(ours)


def _serve(rank, count, pipe):
    global _groups_made
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    tinydevice.install()
    while True:
        prefix, function, args, kwargs = pipe.recv()
        gc.freeze()
        _place.update(rank=rank, count=count, prefix=prefix)
        _groups_made = itertools.count()
        try:
            pipe.send((True, function(*args, **kwargs)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


@contextmanager
def process_group(backend="gloo"):
    """Keeps the group from run to run until an error breaks it. A hang ends as an error after a minute."""
    if not dist.is_initialized():
        store = dist.FileStore(f"{_place['prefix']}-{next(_groups_made)}", -1)
        dist.init_process_group(
            backend,
            store=store,
            rank=_place["rank"],
            world_size=_place["count"],
            timeout=timedelta(minutes=1),
        )
    try:
        yield _place["rank"]
    except BaseException:
        dist.destroy_process_group()
        raise
    finally:
        tinydevice.reset()
        gc.collect()  # Ends the run's guard, and its thread.


@contextmanager
def launched():
    """As under `torchrun`, but with the process group there already."""
    with process_group() as rank:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 0}
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "TORCHELASTIC_RUN_ID": "test"}
        with mock.patch.dict(os.environ, {"OMP_NUM_THREADS": "1"} | {k: str(v) for k, v in place.items()}):
            torch.manual_seed(0)
            yield rank
