import lightning.pytorch as L
import pytest
import torch
from accelerate import DistributedType
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.pipelining import PipelineStage

from oomguard import AccelerateGuard, Guard, OOMGuard
from tests import runs
from tests.integrations.loops import fresh_accelerator
from tests.integrations.modules import Tagger, trainer_with


def unstarted(kind):
    """An instance of a class that cannot be built without a GPU, or without a pipeline around it."""
    instance = object.__new__(kind)
    if isinstance(instance, torch.nn.Module):
        torch.nn.Module.__init__(instance)
    return instance


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: unstarted(FullyShardedDataParallel), "FSDP1"),
        (lambda: unstarted(PipelineStage), "pipeline parallelism"),
        (lambda: torch.compile(runs.network(), mode="reduce-overhead"), "CUDA graphs"),
    ],
)
def test_models(build, name):
    with pytest.raises(ValueError, match=name):
        Guard(build())


@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        (L.strategies.DeepSpeedStrategy, "DeepSpeed"),
        (L.strategies.FSDPStrategy, "FSDP1"),
        (L.strategies.XLAStrategy, "XLA"),
    ],
)
def test_lightning_strategies(strategy, name):
    trainer = trainer_with()
    trainer._accelerator_connector.strategy = unstarted(strategy)

    with pytest.raises(ValueError, match=name):
        OOMGuard().setup(trainer, Tagger(), "fit")


@pytest.mark.parametrize(("kind", "name"), [("DEEPSPEED", "DeepSpeed"), ("XLA", "XLA")])
def test_accelerate_back_ends(kind, name):
    accelerator = fresh_accelerator()
    accelerator.state.distributed_type = DistributedType(kind)
    try:
        with pytest.raises(ValueError, match=name):
            AccelerateGuard(accelerator, runs.network())
    finally:
        fresh_accelerator()
