"""A healthy DDP step on two gloo processes, with the guard over without, and the collectives of a step."""

import os
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import oomguard
from benchmarks.models import adamw, batch_norm_net, guarded_step, plain_step, transformer
from benchmarks.timing import comparison, interleaved

RANKS = 2


def measure(quick):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (Path(folder), 1 if quick else 150), RANKS)
        return torch.load(Path(folder) / "rows0.pt")


def _rank(rank, folder, rounds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(minutes=2))
    networks = {"transformer": transformer, "BatchNorm net": batch_norm_net}
    rows = [{"network": name, **_compare(*build(), rounds)} for name, build in networks.items()]
    torch.save(rows, folder / f"rows{rank}.pt")
    dist.barrier()
    os._exit(0)  # A thread of gloo that frees a tensor while Python shuts down aborts the process.


def _compare(model, batch, rounds):
    model = DistributedDataParallel(model)
    optimizer = adamw(model)
    guard = oomguard.Guard(model, optimizer)
    plain, guarded = plain_step(model, optimizer, batch), guarded_step(guard, model, optimizer, batch)
    times = comparison(interleaved(plain, guarded, rounds))
    return times | {"collectives without": _collectives_of(plain), "with": _collectives_of(guarded)}


def _collectives_of(step):
    def count():
        """On every group, so that a vote on a group of the guard's own would show."""
        return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)

    before = count()
    step()
    return count() - before
