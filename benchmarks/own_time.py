"""The guard's own time on a healthy step that computes nothing, on a Llama. Target: linear in the layers."""

from statistics import median

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import oomguard
from benchmarks.device import DEVICE
from benchmarks.models import adamw
from benchmarks.timing import interleaved


def measure(quick):
    for layers in (1, 2) if quick else (12, 32, 80):
        sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes)).to(DEVICE)
        pairs = interleaved(*_steps(model), rounds=1 if quick else 1000)
        yield {
            "layers": layers,
            "modules": len(list(model.modules())),
            "parameter tensors": len(list(model.parameters())),
            "own time, µs": f"{1e6 * median(second - first for first, second in pairs):.0f}",
        }


def _steps(model):
    """Every parameter has optimizer state, and only one gets a gradient."""
    tokens, optimizer, weight = (
        torch.randint(64, (4, 8), device=DEVICE),
        adamw(model),
        model.model.norm.weight,
    )
    batch = {"input_ids": tokens, "labels": tokens}
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    guard = oomguard.Guard(model, optimizer)

    def unguarded():
        weight.sum().backward()
        optimizer.step()
        weight.grad = None

    def guarded():
        guard.backward(lambda _: weight.sum(), batch)
        guard.step()
        weight.grad = None

    return unguarded, guarded
