"""DDP and FSDP2 through Lightning and Accelerate, with rank 1 short of memory."""

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from lightning.pytorch import Callback
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

from oomguard import OOMGuard, OutOfRemedies
from tests import runs, tinydevice
from tests.distributed.jobs import assert_same, local
from tests.distributed.workers import launched
from tests.integrations.loops import accelerated, fresh_accelerator
from tests.integrations.modules import Tagger, fit
from tests.integrations.test_lightning_manual import Adversaries


class Squeeze(Callback):
    """Takes memory from rank 1 as of its third batch, when DDP has set itself up."""

    def __init__(self, free):
        self.free = free

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.global_rank == 1 and trainer.global_step >= 2:
            tinydevice.set_capacity(tinydevice.live() + self.free)

    def on_train_end(self, trainer, module):
        tinydevice.set_capacity(None)

    def on_exception(self, trainer, module, exception):
        tinydevice.set_capacity(None)


class Synced(Tagger):
    def training_step(self, batch, batch_idx):
        loss = runs.token_loss(self.network, batch)
        self.log("loss", loss, sync_dist=True, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("size", self.network(batch[0]).square().mean(), sync_dist=True, on_step=True)


class Sharded(Synced):
    def configure_model(self):
        for layer in (*self.network[::2], self.network):
            fully_shard(layer, mesh=self.device_mesh["data_parallel"])


def strategy_for(kind):
    if kind is Sharded:
        return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    return "ddp_find_unused_parameters_true" if kind is Adversaries else "ddp"


def fit_on_rank(kind, guard, free, **options):
    torch.manual_seed(0)
    module = kind()
    torch.manual_seed(dist.get_rank())
    batches, validation = runs.padded_batches(8, 24), runs.padded_batches(2, 100)
    callbacks = [guard, Squeeze(free)] if guard else []
    options |= {"devices": 2, "strategy": strategy_for(kind), "use_distributed_sampler": False}
    trainer = fit(
        module, batches, *callbacks, validation=None if kind is Adversaries else validation, **options
    )
    metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return [local(parameter) for parameter in trainer.lightning_module.parameters()], metrics


def compare_fits(kind, options):
    with launched():
        guard = OOMGuard()
        assert_same(fit_on_rank(kind, guard, 300_000, **options), fit_on_rank(kind, None, None, **options))
        return guard.stats, guard.report()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Synced, {}),
        (Synced, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}),
        (Sharded, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}),
        (Adversaries, {}),
    ],
)
def test_lightning(on_ranks, kind, options):
    (_, report), (stats, _) = on_ranks(compare_fits, kind, options)

    assert stats.ooms and stats.exact and "Rank 1: " in report


def skip_in_lightning():
    with launched():
        guard = OOMGuard(on_failure="skip")
        return fit_on_rank(Synced, guard, 12_000, limit_val_batches=0)[0], guard.stats.skipped_batches


def test_a_skipping_rank_still_joins_the_synced_logs(on_ranks):
    (first, _), (second, skipped) = on_ranks(skip_in_lightning)

    assert first == second and skipped == 6


class SyncedNowAndThen(Tagger):
    def training_step(self, batch, batch_idx):
        loss = runs.token_loss(self.network, batch)
        if batch_idx % 2 == 0:
            self.log("loss", loss, sync_dist=True)
        return loss


def stop_in_lightning(kind, on_failure):
    with pytest.raises(OutOfRemedies) as stop, launched():
        fit_on_rank(kind, OOMGuard(on_failure=on_failure), 12_000)
    return str(stop.value)


@pytest.mark.parametrize(("kind", "on_failure"), [(Synced, "raise"), (SyncedNowAndThen, "skip")])
def test_every_lightning_rank_stops(on_ranks, kind, on_failure):
    assert all("rank 1" in message for message in on_ranks(stop_in_lightning, kind, on_failure))


def stop_in_a_hook(hook):
    def ask_for_too_much(self, trainer, *_, **__):
        if trainer.global_rank == 1:
            with tinydevice.free(0):
                torch.empty(2**25, device=tinydevice.DEVICE)

    previews = type("Previews", (Callback,), {hook: ask_for_too_much})()
    options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False, "max_epochs": 2}
    with pytest.raises(OutOfRemedies) as stop, launched():
        fit(Synced(), runs.padded_batches(2, 4), previews, OOMGuard(), **options)
    return str(stop.value)


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_batch_end", "on_train_epoch_end"])
def test_an_oom_in_a_hook_on_one_rank_stops_both(on_ranks, hook):
    assert all("`ask_for_too_much`" in one and "rank 1" in one for one in on_ranks(stop_in_a_hook, hook))


def accelerator_for(kind):
    accelerator = fresh_accelerator(gradient_accumulation_steps=2)
    if kind == "fsdp":  # On a CPU, Accelerate would quietly choose DDP.
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
        vars(accelerator.state).update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)
    return accelerator


def compare_loops(kind):
    with launched() as rank:
        torch.manual_seed(0)
        model, batches = runs.network(), runs.padded_batches(16, 24)
        limit = tinydevice.free(300_000) if rank == 1 else None
        guarded = accelerated(model, batches, guard={}, limit=limit, accelerator=accelerator_for(kind))
        plain = accelerated(model, batches, accelerator=accelerator_for(kind))
        assert_same(*([run.losses, *map(local, run.model.parameters())] for run in (guarded, plain)))
        return guarded.guard.stats, type(guarded.model).__name__


@pytest.mark.parametrize(
    ("kind", "wrapper"), [("ddp", "DistributedDataParallel"), ("fsdp", "FSDPSequential")]
)
def test_accelerate(on_ranks, kind, wrapper):
    _, (stats, name) = on_ranks(compare_loops, kind)

    assert stats.ooms and stats.exact and name == wrapper
