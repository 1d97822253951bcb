"""Composer's automatic micro-batching, patched to run on a CPU. See `benchmarks/README.md` to install it."""

import sys
from importlib.util import find_spec
from unittest import mock

import oomguard
from benchmarks.shortages import PADDING

# Composer imports these, and this run uses nothing of them.
_OF_TORCHVISION = [
    "",
    ".datasets",
    ".models.resnet",
    ".ops",
    ".transforms",
    ".transforms.functional",
    ".utils",
]
_UNUSED = {"torchvision": _OF_TORCHVISION, "mcli": [""]}
_STUBS = [package + module for package in _UNUSED if not find_spec(package) for module in _UNUSED[package]]
sys.modules.update({name: mock.MagicMock() for name in _STUBS})
import composer.algorithms  # noqa: E402

for name in _STUBS:
    del sys.modules[name]

# It allows "auto" only on a GPU, and knows an OOM by CUDA's wording.
_ON_A_CPU = {
    "_is_auto_microbatching": lambda size, device: size == "auto",
    "_validate_evaluator": lambda evaluator, device: None,
    "_is_cuda_oom": oomguard.is_oom,
}


def by_samples(run):
    _fit(run, run.loader())


def by_tokens(run):
    data = composer.DataSpec(run.loader(), get_num_tokens_in_batch=_targets_in)
    _fit(run, data, accumulate_train_batch_on_tokens=True)


def _targets_in(batch):
    return sum(token != PADDING for row in batch["tokens"].tolist() for token in row[1:])


def _fit(run, data, **options):
    with mock.patch.multiple("composer.trainer.trainer", **_ON_A_CPU):
        composer.Trainer(
            model=_Model(run.model),
            optimizers=run.optimizer,
            train_dataloader=data,
            max_duration="1ep",
            device="cpu",
            device_train_microbatch_size="auto",
            progress_bar=False,
            **options,
        ).fit()


class _Model(composer.ComposerModel):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch)

    def loss(self, outputs, batch):
        return outputs["loss"]
