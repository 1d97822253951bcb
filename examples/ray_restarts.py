"""A job that leaks host memory streams two interleaved datasets, and Ray Train restarts it after each stop.

python examples/ray_restarts.py FOLDER
"""

import json
import os
import sys
from pathlib import Path

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps Ray on loopback, on Linux too.

import datasets
import lightning.pytorch as L
import psutil
import ray.train.torch
import torch
from datasets.distributed import split_dataset_by_node
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment
from torch import nn
from torch.utils.data import DataLoader

import oomguard

SOURCES, SAMPLES, WORKERS, MIB = 2, 104, 2, 2**20


class Regressor(L.LightningModule):
    def __init__(self, folder, leak):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 1)).double()
        self.folder, self.leak, self.cache = folder, leak, []

    def train_dataloader(self):
        files = [str(self.folder / f"{source}.jsonl") for source in range(SOURCES)]
        sources = [datasets.IterableDataset.from_json(file, cache_dir=str(self.folder)) for file in files]
        stream = datasets.interleave_datasets(sources, stopping_strategy="all_exhausted")
        stream = stream.shuffle(seed=0, buffer_size=16)
        share = split_dataset_by_node(stream, self.global_rank, self.trainer.world_size)
        return DataLoader(share.with_format("torch"), batch_size=4)

    def training_step(self, batch):
        self.cache.append(torch.ones(self.leak, dtype=torch.uint8))  # The bug.
        with (self.folder / f"seen-{self.global_rank}.txt").open("a") as seen:
            print(*batch["id"].tolist(), file=seen)
        inputs = batch["x"].double()
        return nn.functional.mse_loss(self.network(inputs).squeeze(1), inputs.sum(1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def write_sources(folder):
    folder.mkdir(parents=True, exist_ok=True)
    values = torch.randn(SOURCES, SAMPLES, 4, generator=torch.Generator().manual_seed(0)).tolist()
    for source in range(SOURCES):
        rows = ({"id": source * SAMPLES + row, "x": values[source][row]} for row in range(SAMPLES))
        (folder / f"{source}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def train(folder, checkpoint=None, leak=0, **options):
    L.seed_everything(0)
    module = Regressor(folder, leak)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=3, **quiet, **options)
    trainer.fit(module, ckpt_path=checkpoint)
    if trainer.is_global_zero:
        torch.save(module.state_dict(), folder / "weights.pt")


def worker(config):
    folder = Path(config["folder"])
    checkpoints = folder / "checkpoints"  # On a cluster: a shared disk, or a URL.
    # The limit is only to provoke stops. With "auto", Ray's own kill threshold counts.
    memory = psutil.Process().memory_info()
    limit = memory.rss - memory.shared + 450 * MIB
    train(
        folder,
        oomguard.last_checkpoint(checkpoints),
        leak=40 * MIB,
        callbacks=[oomguard.OOMGuard(host_limit=limit, checkpoint_dir=checkpoints)],
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
    )


def main(folder):
    write_sources(folder)
    ray.init(num_cpus=WORKERS + 1, include_dashboard=False, object_store_memory=2**27)
    failures = ray.train.FailureConfig(max_failures=5)
    ray.train.torch.TorchTrainer(
        worker,
        train_loop_config={"folder": str(folder)},
        scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
        run_config=ray.train.RunConfig(storage_path=str(folder), failure_config=failures),
    ).fit()
    ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
