"""A small language model on a device that runs short, with a count of its forward passes and samples.

It runs on the tests' CPU allocator even where there is a GPU: the limits are exact to the byte there, and
the counts do not depend on the hardware.
"""

import functools
import gc
import random
from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from tests import tinydevice
from tests.runs import CallLogger

ROWS, LENGTH, VOCABULARY, WIDTH, PADDING = 32, 32, 32, 16, -100


@dataclass
class Shortage:
    """Attributes:
    lengths: Of each batch's longest sequence.
    room: For a number of optimizer steps done, how many rows of `LENGTH` fit.
    """

    lengths: list[int]
    room: Callable[[int], int]
    optimizer_fails_at: int | None = None

    @functools.cached_property
    def samples(self):
        """Sequences of uneven length, each with its number."""
        draw = random.Random(0)
        sizes = [draw.randint(3, length) if row else length for length in self.lengths for row in range(ROWS)]
        return list(enumerate(draw.choices(range(VOCABULARY), k=size) for size in sizes))

    def capacity(self, step):
        """Bytes beside the weights and AdamW's state: halfway between the rows that fit and one more."""
        rows = self.room(step)
        return sum(_needed(len(self.samples), (1, size), LENGTH) for size in (rows, rows + 1)) // 2

    def fewest_passes(self):
        """Those of one who knows how few parts each batch needs, and never fails."""
        return sum(
            self._fewest_parts(length, self.capacity(step)) for step, length in enumerate(self.lengths)
        )

    def _fewest_parts(self, length, capacity):
        cuts = (
            tuple(len(range(start, ROWS, parts)) for start in range(parts)) for parts in range(1, ROWS + 1)
        )
        return next(len(sizes) for sizes in cuts if _needed(len(self.samples), sizes, length) <= capacity)


def shortages(steps):
    draw, even = random.Random(0), [LENGTH] * steps
    rare = [8 * LENGTH if step % 50 == min(20, steps // 2) else LENGTH for step in range(steps)]
    return {
        "11 of 32 fit": Shortage(even, lambda step: 11),
        "rare long batches": Shortage(rare, lambda step: 100),
        "a neighbour": Shortage(even, lambda step: 11 if steps // 3 <= step < 2 * steps // 3 else 40),
        "mixed lengths": Shortage([4 * draw.randint(2, 16) for _ in even], lambda step: 20),
    }


def collate(samples):
    numbers, sequences = zip(*samples, strict=True)
    longest = max(map(len, sequences))
    padded = torch.tensor([sequence + [PADDING] * (longest - len(sequence)) for sequence in sequences])
    return {"numbers": torch.tensor(numbers), "tokens": padded}


class LanguageModel(nn.Module):
    """One causal attention layer in float64, with a mean loss over the tokens."""

    def __init__(self, samples):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.head = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.Tanh(), nn.Linear(4 * WIDTH, VOCABULARY))
        # Adds nothing to the output, but its gradient shows which samples reached an update.
        self.tracer = nn.Parameter(torch.zeros(samples, 1, 1))
        self.double()

    def forward(self, numbers, tokens):
        traced = self.tracer[numbers]
        hidden = self.embed(tokens[:, :-1].clamp(min=0)) + (traced - traced.detach())
        hidden = hidden + F.scaled_dot_product_attention(*self.project(hidden).chunk(3, 2), is_causal=True)
        return {"loss": F.cross_entropy(self.head(hidden).flatten(0, 1), tokens[:, 1:].flatten())}


class Run:
    """A model and its optimizer, watched from outside, so that every tool is counted in the same way."""

    def __init__(self, shortage):
        tinydevice.install()
        self.shortage, self.samples = shortage, shortage.samples
        self.model = LanguageModel(len(self.samples))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self._passes, self.steps = CallLogger(), 0
        self.uses = Counter()
        self._base = None
        self._optimizer_fails_at = shortage.optimizer_fails_at
        self.model.register_forward_pre_hook(self._before_forward)
        self.model.embed.register_forward_hook(self._after_embedding)
        self.optimizer.register_step_post_hook(self._after_step)

    def loader(self, batch_size=ROWS):
        return torch.utils.data.DataLoader(self.samples, batch_size, collate_fn=collate)

    def start_again(self):
        """The initial weights and no optimizer state, as a new model would have."""
        tinydevice.set_capacity(None)
        self.model.load_state_dict(LanguageModel(len(self.samples)).state_dict())
        self.model.zero_grad()
        self.optimizer.state.clear()

    def weights(self):
        return torch.cat(
            [p.detach().flatten() for p in self.model.parameters() if p is not self.model.tracer]
        )

    @contextmanager
    def limited(self):
        gc.collect()
        self.shortage.fewest_passes()  # Measures every capacity, which could not be done under a limit.
        adamw_state = 2 * sum(parameter.nbytes for parameter in self.model.parameters())
        self._base = tinydevice.live() + adamw_state
        try:
            yield
        finally:
            self._base = None
            tinydevice.reset()

    @property
    def passes(self):
        return len(self._passes)

    def _before_forward(self, *_):
        self._passes.append(None)
        if self._base is not None:
            tinydevice.set_capacity(self._base + self.shortage.capacity(self.steps))

    def _after_embedding(self, module, inputs, output):
        if self._base is not None and self.steps == self._optimizer_fails_at:
            self._optimizer_fails_at = None
            output.register_hook(lambda _: tinydevice.fail_in(8))  # Past backward, and into the update.

    def _after_step(self, *_):
        self.steps += 1
        slopes = self.model.tracer.grad.flatten().tolist()
        self.uses.update(number for number, slope in enumerate(slopes) if slope)


@functools.cache
def _needed(samples, sizes, length):
    """The peak of hand-written accumulation over parts of these sizes, with the batch and the gradients."""
    model = LanguageModel(samples)
    before = tinydevice.live()
    tinydevice.reset_peak()
    batch = collate([(0, [0] * length)] * sum(sizes))
    for part in zip(batch["numbers"].split(sizes), batch["tokens"].split(sizes), strict=True):
        model(*part)["loss"].backward()
    return tinydevice.peak() - before
