"""Workloads that splitting cannot save, in real models' proportions, for the tests and the benchmark."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests import runs, tinydevice
from tests.remedies.models import UNet

SGD = partial(torch.optim.SGD, lr=0.01)


@dataclass
class Workload:
    model: nn.Module
    batch: object
    loss: Callable
    optimizer: Callable = SGD

    def train(self, steps, **options):
        """`options` are those of `runs.train`."""
        torch.manual_seed(2)
        return runs.train(self.model, [self.batch] * steps, self.loss, optimizer=self.optimizer, **options)

    def needed(self, steps=2):
        """The most bytes that the unguarded run holds beside its weights."""
        weights = sum(tensor.nbytes for tensor in (*self.model.parameters(), *self.model.buffers()))
        return tinydevice.needed_by(lambda: self.train(steps)) - weights

    def share(self, share):
        """A limit that leaves this share of what the unguarded run needs beyond the weights."""
        return tinydevice.free(int(share * self.needed()))


def _on_device(model, batch, loss, optimizer=SGD):
    def move(tensor):
        return tensor.to(tinydevice.DEVICE, torch.float64 if tensor.is_floating_point() else None)

    return Workload(model.to(tinydevice.DEVICE, torch.float64), tuple(map(move, batch)), loss, optimizer)


def resnet(width=4, rows=16, pixels=64):
    """ResNet-50's 3 + 4 + 6 + 3 bottlenecks, with BatchNorm in training mode."""
    torch.manual_seed(0)
    sizes = [width * factor for factor in (4, 8, 16, 32)]
    config = transformers.ResNetConfig(embedding_size=width, hidden_sizes=sizes, num_labels=10)
    model = transformers.ResNetForImageClassification(config).train()
    batch = torch.randn(rows, 3, pixels, pixels), torch.randint(10, (rows,))
    return _on_device(model, batch, lambda model, batch: F.cross_entropy(model(batch[0]).logits, batch[1]))


def llama(hidden=32, layers=16, tokens=512):
    """Llama-3.2-1B has 16 layers, an MLP 4 times as wide, and a tied vocabulary 62.6 times as wide."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=128256 * hidden // 2048,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=1,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).train().to(tinydevice.DEVICE)
    text = torch.randint(config.vocab_size, (1, tokens)).to(tinydevice.DEVICE)
    return Workload(model, (text,), lambda model, batch: model(batch[0], labels=batch[0]).loss)


class Tower(nn.Module):
    def __init__(self, width, layers, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(20, width)
        layer = partial(nn.TransformerEncoderLayer, width, 2, 4 * width, dropout, batch_first=True)
        self.layers = nn.ModuleList(layer() for _ in range(layers))

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return hidden.mean(1)


class TwoTowers(nn.Module):
    def __init__(self, width=16, layers=4, tower=Tower):
        super().__init__()
        self.queries, self.documents = tower(width, layers), tower(width, layers)

    def forward(self, queries, documents):
        return in_batch_negatives(self.queries(queries), self.documents(documents))


def in_batch_negatives(queries, documents):
    scores = 20 * F.normalize(queries, dim=-1) @ F.normalize(documents, dim=-1).T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def two_towers(rows=512, tokens=16, **shape):
    torch.manual_seed(0)
    return _on_device(
        TwoTowers(**shape), torch.randint(20, (2, rows, tokens)), lambda model, batch: model(*batch)
    )


def adamw(width=64, layers=12, optimizer=runs.adamw):
    """Its weights, gradients and optimizer state are all that matters."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))
    batch = torch.randn(2, 4, width)
    return _on_device(model, batch, lambda model, batch: F.mse_loss(model(batch[0]), batch[1]), optimizer)


def unet(pixels=64):
    torch.manual_seed(0)
    batch = [torch.randn(1, 3, pixels, pixels)]
    return _on_device(UNet(8, levels=4), batch, lambda model, batch: model(batch[0]).square().mean())
