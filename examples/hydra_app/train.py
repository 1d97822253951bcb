"""A Hydra app whose code never names the guard: `conf/callbacks/oom_guard.yaml` adds it.

python train.py
python train.py callbacks.oom_guard.micro_batch_size=16
python train.py 'callbacks=[default]'    # Without the guard, it dies.
"""

from contextlib import nullcontext

import hydra
import lightning as L
import torch
from hydra.utils import instantiate
from torch.utils.data import DataLoader, TensorDataset


@hydra.main(config_path="conf", config_name="train", version_base="1.3")
def main(config):
    L.seed_everything(config.seed)
    inputs = torch.randn(config.samples, 512, 8)
    loader = DataLoader(TensorDataset(inputs, (inputs.sum(2) > 0).long()), config.batch_size)
    model = instantiate(config.model)
    callbacks = [instantiate(callback) for callback in config.callbacks.values()]
    trainer = L.Trainer(**config.trainer, callbacks=callbacks)
    with instantiate(config.rehearsal) or nullcontext():
        trainer.fit(model, loader)


if __name__ == "__main__":
    main()
