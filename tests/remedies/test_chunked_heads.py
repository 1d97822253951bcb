"""One long text and a large vocabulary, under a limit that has no room for the logits."""

import copy
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.trainer_pt_utils import LabelSmoother
from trl.trainer.utils import entropy_from_logits, selective_log_softmax

import oomguard
from tests import runs, tinydevice
from tests.integrations import trainers
from tests.integrations.loops import fresh_accelerator
from tests.remedies.workloads import SGD, Workload, llama

pytestmark = pytest.mark.usefixtures("device")

VOCABULARY, WIDTH, TOKENS = 2000, 8, 128
LOGITS_BYTES = 8 * VOCABULARY * TOKENS


def text():
    return torch.randint(VOCABULARY, (1, TOKENS))


def assert_chunked_exactly(workload, room, **tolerance):
    guarded = workload.train(2, guard={}, limit=tinydevice.free(int(room * LOGITS_BYTES)))

    guarded.assert_same_as(workload.train(2), **tolerance)
    assert guarded.guard.stats.ooms and guarded.guard.stats.verdict == "exact"
    assert "2 of 2 batches chunked" in guarded.guard.report()


def causal(family, **settings):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": WIDTH}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes, **heads, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def with_lora(model, layers):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=layers, init_lora_weights=False))


def own_loss(model, batch):
    return model(batch, labels=batch.masked_fill(batch % 7 == 0, -100), use_cache=False).loss


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(partial(causal, "llama"), id="Llama"),
        pytest.param(partial(causal, "qwen2", tie_word_embeddings=True), id="Qwen2 with tied weights"),
        pytest.param(partial(causal, "gemma2", final_logit_softcapping=0.1), id="Gemma 2 with its soft cap"),
        pytest.param(lambda: with_lora(causal("llama"), "all-linear"), id="LoRA"),
        pytest.param(lambda: with_lora(causal("llama"), ["q_proj", "lm_head"]), id="LoRA on the head"),
    ],
)
def test_causal_models_of_transformers(build):
    assert_chunked_exactly(Workload(build(), text(), own_loss), room=0.5, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("share", "remedies"), [(0.5, ("chunking",)), (0.2, ("checkpointing", "chunking"))])
def test_blocks_are_checkpointed_only_if_chunking_is_not_enough(share, remedies):
    workload = llama(hidden=16, layers=4, tokens=128)
    guarded = workload.train(5, guard={}, limit=workload.share(share))

    guarded.assert_same_as(workload.train(5), rtol=1e-5, atol=1e-6)
    assert guarded.guard.stats.ooms and guarded.guard.stats.remedies == remedies


class GPT(nn.Module):
    def __init__(self, multiplies=False):
        super().__init__()
        self.embed, self.block = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = None if multiplies else nn.Linear(WIDTH, VOCABULARY)
        self.double()

    def forward(self, tokens):
        hidden = self.block(self.embed(tokens).cumsum(1)).tanh()
        return hidden @ self.embed.weight.T if self.head is None else self.head(hidden)


def flat(logits, tokens, **options):
    return F.cross_entropy(logits[:, :-1].reshape(-1, logits.size(-1)), tokens[:, 1:].reshape(-1), **options)


def with_statistics(logits, tokens):
    with torch.no_grad():
        accuracy = (logits.argmax(-1) == tokens).double().mean()
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
    return flat(logits, tokens) * (1 + accuracy + entropy)


def scaled_in_place(logits, tokens):
    logits /= 0.7
    return flat(logits, tokens)


def first_used_without_gradients(logits, tokens):
    with torch.no_grad():
        constant = logits * 2
    return flat(logits + constant, tokens)


ROW_WISE = {
    "flattened": flat,
    "transposed": lambda logits, tokens: F.cross_entropy(logits.transpose(1, 2), tokens),
    "summed and smoothed": partial(flat, reduction="sum", label_smoothing=0.1),
    "class weights": partial(flat, weight=torch.linspace(0.1, 1, VOCABULARY).double(), ignore_index=3),
    "a mask of tokens": lambda logits, tokens: F.cross_entropy(logits[tokens > 99], tokens[tokens > 99]),
    "log-probabilities": lambda logits, tokens: -logits.log_softmax(-1).gather(-1, tokens[..., None]).mean(),
    "a z-loss": lambda logits, tokens: flat(logits, tokens) + logits.logsumexp(-1).square().mean(),
    "accuracy and entropy": with_statistics,
    "scaled, and without the last words": lambda logits, tokens: flat(logits[..., :-8] / 0.7, tokens % 1000),
    "TRL's log-probabilities": lambda logits, tokens: -selective_log_softmax(logits / 0.7, tokens).mean(),
    "the Trainer's label smoothing": lambda logits, tokens: LabelSmoother()([logits], tokens, True),
    "a bias, as BART adds": lambda logits, tokens: flat(
        logits + torch.linspace(0, 1, VOCABULARY)[None], tokens
    ),
    "TRL's entropy": lambda logits, tokens: flat(logits, tokens) - entropy_from_logits(logits, 50).mean(),
    "a use without gradients": first_used_without_gradients,
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_the_logits_of_a_hand_written_gpt_are_never_whole(name):
    assert_chunked_exactly(Workload(GPT(), text(), lambda model, ids: ROW_WISE[name](model(ids), ids)), 0.5)


def test_a_head_that_multiplies_by_the_embedding():
    assert_chunked_exactly(
        Workload(GPT(multiplies=True), text(), lambda model, ids: flat(model(ids), ids)), 0.5
    )


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.view_as(logits)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.neg_()


def with_gradient_hook(logits, tokens):
    logits.register_hook(lambda gradient: gradient.mul_(3))
    return flat(logits, tokens)


def with_a_banned_word(logits, tokens):
    logits.data[..., 5] = -9.0
    return flat(logits, tokens)


def written_through_a_view(logits, tokens):
    logits.detach()[0, :9].mul_(2)
    return flat(logits, tokens)


NEEDING_THEM_WHOLE = {
    "a hook on their gradient": with_gradient_hook,
    "a write to some of them": with_a_banned_word,
    "a write through a view": written_through_a_view,
    "a cast to their dtype": lambda logits, tokens: (
        flat(logits, tokens) + torch.ones(3).type_as(logits).sum()
    ),
    "a custom function": lambda logits, tokens: flat(Reversed.apply(logits), tokens),
    "a mean over the tokens": lambda logits, tokens: flat(logits, tokens) + logits.mean(1).square().mean(),
}


@pytest.mark.parametrize("name", NEEDING_THEM_WHOLE)
def test_a_step_that_needs_the_logits_whole_gets_the_right_values(name):
    workload = Workload(GPT(), text(), lambda model, ids: NEEDING_THEM_WHOLE[name](model(ids), ids))

    guarded = workload.train(2, guard={"remedies": ["chunking"]}, limit=workload.share(0.95))

    guarded.assert_same_as(workload.train(2))
    assert guarded.guard.stats.ooms and guarded.guard.stats.verdict == "exact"


def with_a_checkpoint(model, tokens):
    return flat(model(tokens), tokens) + checkpoint(
        flat, model(tokens[:, :32]), tokens[:, :32], use_reentrant=False
    )


def with_torchscript(model, tokens):
    logits = model(tokens)
    return flat(logits, tokens) + torch.jit.trace(lambda one: one.mean(), torch.ones(1))(logits[:, :8])


def with_a_bias_that_is_updated(model, tokens):
    bias = torch.zeros(VOCABULARY).double()
    loss = flat(model(tokens) + bias, tokens)
    bias.data[::2] += 1  # As moving averages are often written. It leaves the version as it was.
    return loss


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("loss", [with_a_checkpoint, with_torchscript, with_a_bias_that_is_updated])
def test_a_step_that_lazy_logits_would_miss_or_break(loss):
    workload = Workload(GPT(), text(), loss)

    guarded = workload.train(1, guard={"remedies": ["chunking"]}, limit=workload.share(0.95))

    guarded.assert_same_as(workload.train(1))
    assert guarded.guard.stats.ooms and guarded.guard.stats.verdict == "exact"


def test_a_forward_hook_on_the_head_sees_all_tokens_once():
    def loss(model, tokens):
        seen = []
        with model.head.register_forward_hook(lambda *call: seen.append(call[2].amax(-1)) or call[2] / 2):
            logits = model(tokens)
        (largest,) = seen
        return flat(logits, tokens) + largest.mean()

    assert_chunked_exactly(Workload(GPT(), text(), loss), room=0.5)


def test_logits_that_outlive_the_step_are_whole_and_only_their_loss_is_chunked():
    model, tokens, kept = GPT(), text(), []
    optimizer, expected = torch.optim.SGD(model.parameters(), lr=1.0), model(tokens).detach()
    guard = oomguard.Guard(model, optimizer)

    def loss(tokens):
        kept[:] = [model(tokens)]
        return flat(kept[0], tokens)

    with tinydevice.free(int(3.5 * LOGITS_BYTES)):
        guard.backward(loss, tokens)
        guard.step()

    assert guard.stats.remedies == ("chunking",) and type(kept[0]) is torch.Tensor
    torch.testing.assert_close(kept[0].detach(), expected, **runs.EXACT)


def test_evaluation_of_the_loss():
    model, tokens = GPT(), text()
    guard, expected = oomguard.Guard(model), flat(model(tokens), tokens).detach()

    with tinydevice.free(LOGITS_BYTES // 4), torch.inference_mode():
        loss = guard.run(lambda part: flat(model(part), part), tokens)

    assert guard.stats.ooms
    torch.testing.assert_close(loss, expected, **runs.EXACT)


def test_accelerate_converts_them_to_float32():
    def train(guarded, model=causal("llama"), tokens=text()):  # noqa: B008
        accelerator, model = fresh_accelerator(mixed_precision="bf16"), copy.deepcopy(model)
        model, optimizer = accelerator.prepare(model, SGD(model.parameters()))
        if not guarded:
            accelerator.backward(own_loss(model, tokens))
            return runs.gradients(model)
        guard = oomguard.AccelerateGuard(accelerator, model, optimizer)
        with tinydevice.free(LOGITS_BYTES // 3):
            guard.backward(partial(own_loss, model), tokens)
        assert "1 of 1 batches chunked" in guard.report()
        return runs.gradients(model)

    torch.testing.assert_close(train(guarded=True), train(guarded=False), rtol=0.02, atol=2e-4)


def test_the_trainer(tmp_path):
    model, data = causal("llama"), [{"input_ids": ids, "labels": ids} for ids in (text()[0], text()[0])]
    fit = partial(trainers.fit, model, data, tmp_path, per_device_train_batch_size=1)

    trainers.assert_recovered(fit(guard={}, limit=tinydevice.free(LOGITS_BYTES // 2)), fit())


@pytest.mark.parametrize(
    ("remedies", "loss", "way_out"),
    [
        (["split"], flat, 'Add "chunking" to `remedies`'),
        (["chunking"], with_gradient_hook, "because the step uses `register_hook` on them"),
        (["chunking"], scaled_in_place, "because the step uses `div_` on them"),
    ],
)
def test_the_diagnosis_names_the_logits(remedies, loss, way_out):
    workload = Workload(GPT(), text(), lambda model, ids: loss(model(ids), ids))

    with pytest.raises(oomguard.OutOfRemedies) as stop:
        workload.train(1, guard={"remedies": remedies}, limit=tinydevice.free(LOGITS_BYTES // 2))

    assert "The logits are what does not fit: 128 tokens x a vocabulary of 2,000" in str(stop.value)
    assert way_out in str(stop.value)
