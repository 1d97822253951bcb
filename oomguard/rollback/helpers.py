"""Tell a helper object, which holds a step's state, from the machinery around the step."""

from __future__ import annotations

import functools
import sys

from torch import nn

# Their objects run the loop, feed it or record it. What those have done cannot be taken back.
_MACHINERY = frozenset(
    (
        *("torch", "torchdata", "torchmetrics", "triton", "oomguard"),
        *("lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "transformers", "deepspeed"),
        *("ray", "hydra", "omegaconf", "optuna", "datasets", "tokenizers", "vllm", "ignite.engine"),
        *("wandb", "mlflow", "comet_ml", "neptune", "clearml", "tensorboard", "tensorboardX", "loguru"),
        *("tqdm", "rich", "matplotlib", "pandas", "pytest", "_pytest"),
    )
)
# Of the standard library's classes, these only hold data or give a class its form.
_PLAIN_BASES = frozenset(
    ("object", "ABC", "Generic", "Protocol", "SimpleNamespace", "Namespace", "_AttributeHolder")
)
_MACHINERY_NAMES = ("Loader", "Dataset", "DataModule", "Logger", "Writer")


@functools.lru_cache(maxsize=4096)
def is_helper(kind: type) -> bool:
    """Whether a rollback restores the attributes of this class's objects, if a model holds one."""
    if issubclass(kind, nn.Module) or hasattr(kind, "__next__"):
        return False
    return kind is not object and not any(map(_is_machinery, kind.__mro__))


def _is_machinery(base: type) -> bool:
    module = str(base.__module__)
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return base.__name__ not in _PLAIN_BASES and package != "collections"
    return (
        package in _MACHINERY
        or module.startswith(tuple(name for name in _MACHINERY if "." in name))
        or base.__name__.endswith(_MACHINERY_NAMES)
    )
