"""What following a loader adds to each batch. Run it as `python -m tests.resuming.overhead`."""

import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from oomguard.resuming.cursor import Cursor
from tests.resuming.test_streams import collate, interleaved, write_sources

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
