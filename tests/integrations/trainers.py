"""Tiny Hugging Face models, padded text, and a Trainer with and without a guard."""

import copy
from contextlib import nullcontext

import torch
import transformers
from accelerate.state import AcceleratorState, GradientState

import oomguard
from tests import runs, tinydevice

VOCABULARY, PAD, END = 32, 0, 1
# The language models' own losses are computed in float32, whatever the weights are.
CLOSE = {"rtol": 0, "atol": 1e-6}
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
}


def causal(dropout=0.0):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": VOCABULARY, "n_positions": 32, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=END, eos_token_id=END)
    return transformers.GPT2LMHeadModel(config).double()


def llama(dropout=0.0, layers=1):
    config = transformers.LlamaConfig(**_SIZES | {"num_hidden_layers": layers}, attention_dropout=dropout)
    return transformers.LlamaForCausalLM(config).double()


def masked(dropout=0.0, head=transformers.BertForMaskedLM):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return head(transformers.BertConfig(**_SIZES, **rates)).double()


def classifier():
    return masked(head=transformers.BertForSequenceClassification)


def seq2seq(dropout=0.0):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, dropout_rate=dropout, decoder_start_token_id=PAD, **sizes
    )
    return transformers.T5ForConditionalGeneration(config).double()


def text(model, rows, positions=24):
    """One padded batch of uneven rows, labelled as this model expects."""
    ids, mask = _padded(rows, positions)
    labels = ids.masked_fill(~mask, -100)
    if model.config.is_encoder_decoder:
        targets, target_mask = _padded(rows, positions // 2)
        labels = targets.masked_fill(~target_mask, -100)
    elif isinstance(model, transformers.BertForMaskedLM):
        labels[torch.rand(rows, positions) > 0.2] = -100  # Leaves some rows with no target.
    elif isinstance(model, transformers.BertForSequenceClassification):
        labels = torch.randint(2, (rows,))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def _padded(rows, positions):
    mask = torch.arange(positions) < torch.randint(2, positions + 1, (rows, 1))
    return torch.randint(2, VOCABULARY, (rows, positions)).masked_fill(~mask, PAD), mask


def samples(model, count):
    batch = text(model, count)
    return [{name: field[row] for name, field in batch.items()} for row in range(count)]


def own_loss(model, batch):
    return model(**batch).loss


def room_for(rows, model):
    with torch.random.fork_rng():
        return runs.room_for(rows, model, text(model, rows), own_loss)


def room_to_evaluate(rows, model):
    with torch.random.fork_rng(), torch.no_grad():
        batch = text(model, rows)
        return tinydevice.free(tinydevice.needed_by(lambda: model(**batch)))


def arguments_for(kind, directory, reset=True, **arguments):
    """Training arguments of this class, for one quiet epoch on the tests' device."""
    if reset:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    defaults = {
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 16,
        "num_train_epochs": 1,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,  # Or Adam turns the rounding of a gradient that should be 0 into a full step.
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": tinydevice.DEVICE == "cpu",
        "disable_tqdm": True,
    }
    arguments = kind(str(directory), **defaults | arguments)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # With several, the Trainer would take DataParallel.
    return arguments


def trainer_for(model, data, directory, *, kind=transformers.Trainer, given=None, **arguments):
    """A Trainer for a copy of `model`. `given` goes to the Trainer, and the rest to its arguments."""
    arguments = {"max_grad_norm": 0.1} | arguments
    arguments = arguments_for(transformers.Seq2SeqTrainingArguments, directory, **arguments)
    return kind(model=copy.deepcopy(model), args=arguments, train_dataset=data, **(given or {}))


def fit(model, data, directory, *, guard=None, limit=None, resume=None, **options):
    """`guard` holds the guard's options, or is None for an unguarded run."""
    trainer = trainer_for(model, data, directory, **options)
    guard = None if guard is None else oomguard.guard_trainer(trainer, **guard)
    with limit or nullcontext():
        trainer.train(resume_from_checkpoint=resume)
    return result_of(trainer, guard)


def result_of(trainer, guard=None):
    logged = ("loss", "grad_norm", "learning_rate", "eval_loss")
    figures = [entry[name] for entry in trainer.state.log_history for name in logged if name in entry]
    result = runs.Trained(trainer.model, figures, guard)
    result.trainer = trainer
    return result


def assert_recovered(guarded, plain, **tolerance):
    runs.assert_same_weights(guarded.model, plain.model, **(tolerance or CLOSE))
    torch.testing.assert_close(guarded.losses, plain.losses, **(tolerance or {"rtol": 1e-5, "atol": 0}))
    assert guarded.guard.stats.ooms and "Result: exact." in guarded.guard.report()
