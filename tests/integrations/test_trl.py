"""TRL's trainers, unmodified, with LoRA and gradient checkpointing."""

import copy
import inspect

import peft
import pytest
import torch
import transformers
import trl
import trl.trainer.utils

import oomguard
from tests import runs
from tests.effort import slow_except
from tests.integrations import trainers
from tests.integrations.texts import texts, tokenizer

pytest.importorskip("trl.kernels.chunked_logprob", reason="The oldest Transformers allows only an older TRL.")

pytestmark = [
    pytest.mark.any_device(default_device=False),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

TIMED = ("runtime", "per_second", "time", "oomguard/", "total_flos")


@pytest.fixture(autouse=True)
def _small_head(monkeypatch):
    """TRL's head takes a buffer for a vocabulary of 32,768, and its Triton kernels need a real GPU."""
    monkeypatch.setattr(trl.trainer.utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", 32)
    monkeypatch.setattr(trl.kernels.chunked_logprob, "_TRITON_AVAILABLE", False)


def model(kind=transformers.LlamaForCausalLM):
    sizes = {"hidden_size": 16, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, pad_token_id=0, eos_token_id=1, num_labels=1, **sizes)
    return kind(config).double()


def variety(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


class Job:
    """One trainer's set-up, which can be run several times."""

    def __init__(self, name, network, data, given=None, **arguments):
        self.kind, self.config = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
        self.network, self.data, self.given, self.arguments = network, data, given or {}, arguments

    def trainer(self, directory):
        defaults = {
            "per_device_eval_batch_size": 32,
            "eval_strategy": "epoch",
            "gradient_checkpointing": True,
            "bf16": False,
        }
        arguments = trainers.arguments_for(self.config, directory, **defaults | self.arguments)
        torch.manual_seed(0)
        task = "SEQ_CLS" if self.kind is trl.RewardTrainer else "CAUSAL_LM"
        return self.kind(
            model=copy.deepcopy(self.network),
            args=arguments,
            train_dataset=self.data,
            eval_dataset=self.data,
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(target_modules="all-linear", task_type=task, init_lora_weights=False),
            **self.given,
        )


def logs_of(trainer):
    entries = trainer.state.log_history
    return [{name: one[name] for name in one if not any(word in name for word in TIMED)} for one in entries]


PAIRS = ("prompt", "chosen", "rejected")
GRPO = {"num_generations": 4, "max_completion_length": 12, "beta": 0.1, "per_device_eval_batch_size": 16}
JOBS = {
    "sft": lambda: Job("SFT", model(), texts("prompt", "completion")),
    "sft-padding-free": lambda: Job("SFT", model(), texts("text"), padding_free=True, max_length=None),
    "sft-packing": lambda: Job("SFT", model(), texts("text", count=64), packing=True, max_length=24),
    "dpo": lambda: Job("DPO", model(), texts(*PAIRS)),
    "dpo-precomputed": lambda: Job("DPO", model(), texts(*PAIRS), precompute_ref_log_probs=True),
    "reward": lambda: Job("Reward", model(transformers.LlamaForSequenceClassification), texts(*PAIRS)),
    "grpo": lambda: Job("GRPO", model(), texts("prompt", count=8), {"reward_funcs": variety}, **GRPO),
}


@pytest.mark.parametrize("name", slow_except(["sft"], JOBS))
def test_the_weights_and_the_logs_are_those_without_a_limit(device, tmp_path, name):
    job = JOBS[name]()
    plain = job.trainer(tmp_path)
    needed = device.needed_by(plain.train)
    trainer = job.trainer(tmp_path)  # Only now, since that sets the seed for GRPO's sampling.
    guard = oomguard.guard_trainer(trainer)

    with device.free(needed * (0.75 if name == "grpo" else 0.4)):
        trainer.train()

    assert guard.stats.ooms and guard.stats.exact and "split" in guard.stats.remedies, guard.report()
    assert name == "grpo" or "in evaluation" in guard.report()  # GRPO's generation would not fit then.
    runs.assert_same_weights(trainer.model, plain.model, rtol=0, atol=1e-5)
    assert logs_of(trainer) == [pytest.approx(one, rel=1e-4, abs=1e-5) for one in logs_of(plain)]


def test_a_split_of_ktos_batch_is_never_called_exact(tmp_path):
    sizes = {"per_device_train_batch_size": 4, "max_steps": 1, "eval_strategy": "no"}
    trainer = Job("KTO", model(), texts(*PAIRS, count=4), **sizes).trainer(tmp_path)
    guard = oomguard.guard_trainer(trainer, micro_batch_size=2)

    trainer.train()

    assert guard.stats.verdict == "inexact" and "KL term" in guard.report()


@pytest.mark.slow
def test_an_oom_in_grpos_generation_is_named_and_its_way_out_works(full_host, device, tmp_path):
    def job(generated):
        given, sizes = {"reward_funcs": variety}, {"per_device_train_batch_size": 4, "eval_strategy": "no"}
        data = texts("prompt", count=16)
        return Job(
            "GRPO", model(), data, given, generation_batch_size=generated, max_steps=2, **GRPO, **sizes
        )

    large, small = job(64).trainer(tmp_path), job(4).trainer(tmp_path)
    guards = [oomguard.guard_trainer(one, checkpoint_dir=tmp_path) for one in (large, small)]

    with device.free(2**21):
        with pytest.raises(oomguard.OutOfRemedies, match="Lower `generation_batch_size`") as stop:
            large.train()
        small.train()

    assert "_generate_and_score_completions" in str(stop.value) and stop.value.checkpoint
    assert small.state.global_step == 2 and guards[1].stats.exact


@pytest.mark.cuda
@pytest.mark.emulated
def test_trls_own_offloading_is_off_while_the_guard_runs(device, tmp_path, caplog):
    network, data = model(), texts("prompt", "completion")
    options = {"gradient_checkpointing": False, "eval_strategy": "no"}
    plain = Job("SFT", network, data, **options).trainer(tmp_path)
    needed = device.needed_by(plain.train)
    trainer = Job("SFT", network, data, activation_offloading=True, **options).trainer(tmp_path)
    guard, own = oomguard.guard_trainer(trainer), trainer.maybe_activation_offload_context

    with device.free(needed * 0.4):
        trainer.train()

    assert guard.stats.ooms and guard.stats.exact, guard.report()
    runs.assert_same_weights(trainer.model, plain.model, rtol=0, atol=1e-5)
    assert trainer.maybe_activation_offload_context is own and not own.tracker
    trainer.train()
    assert sum("activation_offloading" in line for line in runs.warnings_in(caplog)) == 1


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO", "Reward"])
def test_trl_still_keeps_its_offloading_where_the_guard_looks(name):
    source = inspect.getsource(getattr(trl, f"{name}Trainer").training_step)

    assert "with self.maybe_activation_offload_context:" in source, "Update the Trainer's internals.py."
