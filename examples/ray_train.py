"""Two Ray Train workers run a guarded Lightning module on Ray Data, and one is short of memory."""

import json
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps Ray on loopback, on Linux too.

import lightning.pytorch as L
import numpy as np
import ray
import ray.train
import torch
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, prepare_trainer
from ray.train.torch import TorchTrainer

import oomguard

BATCH, POINTS = 32, 4096


class PointClouds(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Sequential(torch.nn.Linear(1, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))

    def training_step(self, batch):
        points = batch["points"][..., None]
        return torch.nn.functional.mse_loss(self.network(points), points.sin())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


class Neighbour(L.Callback):
    """Plays another job that takes most of worker 1's memory. Leave this out of a real run."""

    def on_train_start(self, trainer, module):
        self.limit = ExitStack()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_rank == 1 and batch_idx == 2:
            self.limit.enter_context(oomguard.testing.memory_limit("280MiB", module.device))

    def on_train_end(self, trainer, module):
        self.limit.close()


def train(config):
    guard, module = oomguard.OOMGuard(), PointClouds()
    trainer = L.Trainer(
        max_epochs=1,
        devices="auto",
        accelerator="cpu",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[guard, Neighbour()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    batches = ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=BATCH)
    prepare_trainer(trainer).fit(module, train_dataloaders=batches)
    weights = sum(parameter.sum().item() for parameter in module.parameters())
    summary = {"steps": trainer.global_step, "ooms": guard.stats.ooms, "exact": guard.stats.exact}
    Path(config["results"], f"{trainer.global_rank}.json").write_text(
        json.dumps(summary | {"weights": weights})
    )


def main():
    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=2**27)
    points = np.random.default_rng(0).normal(size=(2 * 5 * BATCH, POINTS)).astype(np.float32)
    with tempfile.TemporaryDirectory() as results:
        TorchTrainer(
            train,
            train_loop_config={"results": results},
            datasets={"train": ray.data.from_numpy(points).rename_columns({"data": "points"})},
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(storage_path=results),
        ).fit()
        for rank in range(2):
            print(f"worker {rank}:", Path(results, f"{rank}.json").read_text())
    ray.shutdown()


if __name__ == "__main__":
    main()
