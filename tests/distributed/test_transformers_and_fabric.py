"""The Trainer and Fabric on two gloo ranks, of which only the second is short of memory."""

import os
from contextlib import nullcontext

import pytest
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from datasets import Dataset
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

from oomguard import OutOfRemedies, guard_trainer
from tests import runs, tinydevice
from tests.distributed.jobs import local
from tests.distributed.workers import launched
from tests.integrations import trainers
from tests.integrations.fabrics import woven


def force_fsdp2(trainer):
    """Asked for it on a CPU, Accelerate gives DDP."""
    state = trainer.accelerator.state
    state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )


def train_and_evaluate(directory, sharded, guarded):
    with launched() as rank:
        model = trainers.llama().float()
        data = trainers.samples(model, 96)
        options = {"gradient_accumulation_steps": 2, "per_device_eval_batch_size": 48}
        options |= {"eval_strategy": "steps", "eval_steps": 1, "given": {"eval_dataset": data}}
        trainer = trainers.trainer_for(model, data, directory, ddp_backend="gloo", **options)
        if sharded:
            force_fsdp2(trainer)
        guard = guard_trainer(trainer) if guarded else None
        with trainers.room_for(7, model) if guarded and rank == 1 else nullcontext():
            trainer.train()
            trainer.evaluate()
        assert isinstance(trainer.model_wrapped, FSDPModule if sharded else DistributedDataParallel)
        weights = [local(parameter) for parameter in trainer.model.parameters()]
        return (weights, trainers.result_of(trainer).losses), guard and (guard.stats.ooms, guard.report())


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_the_trainer(on_ranks, tmp_path, sharded):
    (first, (ooms, report)), (second, (other_ooms, _)) = on_ranks(train_and_evaluate, tmp_path, sharded, True)
    expected = [result for result, _ in on_ranks(train_and_evaluate, tmp_path, sharded, False)]

    torch.testing.assert_close([first, second], expected, rtol=1e-5, atol=1e-5)
    assert other_ooms > 0 and ooms == (other_ooms if sharded else 0)
    assert "Rank 1" in report and "in evaluation" in report and report.count("Result: exact.") == 2


def fine_tune(directory, room=None):
    """With `room`, the run is guarded and rank 1 has only that many bytes."""
    with launched() as rank:
        model = trainers.llama(layers=4).float()
        rows = [{"input_ids": ids} for ids in torch.randint(2, trainers.VOCABULARY, (96, 24)).tolist()]
        words = Tokenizer(WordLevel({str(word): word for word in range(trainers.VOCABULARY)}, "0"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
        AcceleratorState._reset_state(reset_partial_state=True)
        options = {"per_device_train_batch_size": 16, "num_train_epochs": 1, "logging_steps": 1}
        options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "ddp_backend": "gloo"}
        options |= {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "disable_tqdm": True}
        arguments = SFTConfig(str(directory), **options)
        trainer = SFTTrainer(
            model, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
        )
        guard = room and guard_trainer(trainer)
        with tinydevice.free(room) if room and rank == 1 else nullcontext():
            needed = tinydevice.needed_by(trainer.train)
        names = ("loss", "entropy", "mean_token_accuracy", "num_tokens")
        logs = [[entry[name] for name in names] for entry in trainer.state.log_history if "loss" in entry]
        return (
            [local(parameter) for parameter in model.parameters()],
            logs,
        ), guard.stats if guard else needed


@pytest.mark.slow
def test_trl_which_gathers_its_metrics_inside_the_step(on_ranks, tmp_path):
    plain = on_ranks(fine_tune, tmp_path)
    guarded = on_ranks(fine_tune, tmp_path, plain[1][1] - 400_000)  # The layers' activations take more.

    torch.testing.assert_close([run[0] for run in guarded], [run[0] for run in plain], rtol=1e-5, atol=1e-6)
    assert guarded[1][1].ooms and all(stats.exact for _, stats in guarded)


def stop(directory, options):
    with pytest.raises(OutOfRemedies) as stopped, launched() as rank:
        model = trainers.llama()
        sizes = {"per_device_train_batch_size": 2, "ddp_backend": "gloo"}
        trainer = trainers.trainer_for(model, trainers.samples(model, 16), directory, **sizes)
        guard_trainer(trainer, checkpoint_dir=directory, **options[rank])
        with tinydevice.free(2**24):
            trainer.train()
    return str(stopped.value), stopped.value.checkpoint


def test_one_rank_s_host_limit_stops_both_with_one_checkpoint(on_ranks, tmp_path):
    limits = [{"host_limit": "1TiB"}, {"host_limit": "64MiB"}]

    for message, checkpoint in on_ranks(stop, tmp_path, limits):
        assert "host memory runs out on rank 1" in message
        assert {"optimizer.pt", "oomguard.pt", "rng_state_1.pth"} <= set(os.listdir(checkpoint))


def shard(model, mesh):
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh["data_parallel"])
    return fully_shard(model, mesh=mesh["data_parallel"])


def weave(strategy, guarded):
    with launched() as rank:
        if strategy == "fsdp2":
            strategy = ModelParallelStrategy(shard, data_parallel_size=2, tensor_parallel_size=1)
        fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
        fabric.launch()
        model = runs.network()
        torch.manual_seed(rank)
        batches = runs.padded_batches(4, 16)
        limit = runs.room_for(6, model, batches[0]) if guarded and rank == 1 else None
        trained = woven(fabric, model, batches, guard={} if guarded else None, limit=limit)
        weights = [local(parameter) for parameter in trained.model.parameters()]
        return (weights, trained.losses), trained.guard and trained.guard.stats


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_fabric(on_ranks, strategy):
    guarded, plain = on_ranks(weave, strategy, True), on_ranks(weave, strategy, False)

    torch.testing.assert_close([run[0] for run in guarded], [run[0] for run in plain], **runs.EXACT)
    assert guarded[1][1].ooms and all(stats.exact for _, stats in guarded)
