"""What following a loader and noting a point add to each batch. Run it with `python -m`."""

import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torchmetrics
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import oomguard
from oomguard.resume.cursor import Cursor
from tests.resume.test_streams import collate, interleaved, write_sources

ROUNDS, BATCHES = 15, 500


def added_by_following(loader):
    """In microseconds of CPU time. The loader is left where it is, and the batches come ready made."""
    iterator = iter(loader)
    batches = [next(iterator)] * BATCHES
    cursor, times = Cursor([loader], batches.__iter__, torch.device("cpu"), kept=2), []
    for _ in range(ROUNDS):
        started = time.process_time()
        for _ in cursor.open():
            pass
        times.append((time.process_time() - started) / BATCHES * 1e6)
    return min(times)


def added_by_noting(model, metrics=0):
    model.metrics = torch.nn.ModuleList(torchmetrics.Accuracy("binary") for _ in range(metrics))
    for metric in model.metrics:
        metric.update(torch.ones(1), torch.ones(1))
    guard, times = oomguard.Guard(model, torch.optim.SGD(model.parameters()), host_limit=None), []
    for _ in range(ROUNDS):
        started = time.process_time()
        for _ in range(BATCHES):
            guard._core.batches_trained += 1
            guard._adapter.has_stepped(guard._optimizer)
            guard._adapter._begin_batch(None)
        times.append((time.process_time() - started) / BATCHES * 1e6)
    return min(times)


def layers(count, *kinds):
    return torch.nn.Sequential(*(kind() for _ in range(count) for kind in kinds))


if __name__ == "__main__":
    samples = TensorDataset(torch.zeros(4096, 512), torch.zeros(4096))
    with tempfile.TemporaryDirectory() as folder:
        write_sources(Path(folder))
        loaders = {
            "DataLoader": DataLoader(samples, 32, shuffle=True),
            "StatefulDataLoader": StatefulDataLoader(samples, 32, shuffle=True),
            "StatefulDataLoader, 2 workers": StatefulDataLoader(samples, 32, shuffle=True, num_workers=2),
            "StatefulDataLoader on two interleaved streams": StatefulDataLoader(
                interleaved(Path(folder), buffer=0), 4, collate_fn=collate
            ),
        }
        for name, loader in loaders.items():
            print(f"{name}: {added_by_following(loader):.0f} µs")
    linear, norm = partial(torch.nn.Linear, 64, 64), partial(torch.nn.BatchNorm1d, 64)
    print(f"A point, with 300 parameters: {added_by_noting(layers(150, linear)):.0f} µs")
    print(f"With 53 BatchNorm layers and 4 metrics: {added_by_noting(layers(53, linear, norm), 4):.0f} µs")
