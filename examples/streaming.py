"""Stream two interleaved datasets, stop before host memory runs out, and go on from the same batch."""

import json
import tempfile
from pathlib import Path

import datasets
import lightning as L
import psutil
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import oomguard

SOURCES, SAMPLES = 2, 400


class Regressor(L.LightningModule):
    def __init__(self, leaks):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.leaks, self.cache, self.seen = leaks, [], []

    def training_step(self, batch):
        self.seen += batch["id"].tolist()
        if self.leaks:  # The bug that ends the first run.
            self.cache.append(torch.ones(2**21))
        return F.mse_loss(self.layer(batch["x"]).squeeze(1), batch["x"].sum(1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def loader(folder):
    files = [str(path) for path in sorted(folder.glob("*.jsonl"))]
    sources = [datasets.IterableDataset.from_json(file, cache_dir=str(folder)) for file in files]
    stream = datasets.interleave_datasets(sources, stopping_strategy="all_exhausted")
    return DataLoader(stream.shuffle(seed=0, buffer_size=64).with_format("torch"), batch_size=8)


def fit(model, folder, limit=None, checkpoint=None):
    guards = [oomguard.OOMGuard(), oomguard.HostMemoryGuard(limit, checkpoint_dir=folder)]
    trainer = L.Trainer(max_epochs=1, devices=1, callbacks=guards, default_root_dir=folder, logger=False)
    trainer.fit(model, loader(folder), ckpt_path=checkpoint)


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    for source in range(SOURCES):
        rows = ({"id": source * SAMPLES + row, "x": torch.randn(4).tolist()} for row in range(SAMPLES))
        (folder / f"{source}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    leaky, mended = Regressor(leaks=True), Regressor(leaks=False)
    try:
        # The limit is only to provoke a stop. Without one, the container's or the machine's counts.
        fit(leaky, folder, limit=psutil.Process().memory_info().rss + 100 * 2**20)
    except oomguard.OutOfRemedies as error:
        print(error)
        leaky.cache.clear()
        fit(mended, folder, checkpoint=error.checkpoint)

    once = sorted(leaky.seen + mended.seen) == list(range(SOURCES * SAMPLES))
    print(f"{len(leaky.seen)} samples before the stop, {len(mended.seen)} after. Each exactly once: {once}")
