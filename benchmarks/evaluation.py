"""The time of `guard.run` over that of a plain forward pass, when nothing fails. Target: at most 1.02."""

from functools import partial

import torch

import oomguard
from benchmarks.models import transformer
from benchmarks.timing import comparison, interleaved


def measure(quick):
    for rows, layers in [(1, 1), (1, 2)] if quick else [(8, 2), (48, 9), (8, 60)]:
        model, (inputs, _) = transformer(rows, layers)
        guard = oomguard.Guard(model.eval())
        plain = partial(torch.no_grad()(model), inputs)
        pairs = interleaved(plain, partial(guard.run, model, inputs), 1 if quick else 150)
        yield {"samples": rows, "layers": layers, **comparison(pairs)}
