"""What a scenario is made of: a model with its step and batches, a fault, and the right result."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

ROWS, POSITIONS, FEATURES, WIDTH, CLASSES = 8, 96, 3, 12, 4


@dataclass(frozen=True)
class Room:
    """A real limit, at this share of what the unguarded run needed."""

    share: float


@dataclass(frozen=True)
class Spare:
    """A real limit, this many bytes above what the unguarded run needed."""

    size: int


@dataclass(frozen=True)
class Raised:
    """No limit. The step raises the OOM by itself, if `self.is_guarded`."""


@dataclass(frozen=True)
class Equal:
    """All that a user can see is equal, and the verdict is "exact"."""

    split: bool | None = None  # Whether the batches must be split, or must stay whole. None allows both.


@dataclass(frozen=True)
class Stops:
    """The run ends with `OutOfRemedies`, and all that it did until then is equal."""

    naming: tuple[str, ...] = ()  # The options that the error must offer.


@dataclass(frozen=True)
class EqualOrStops:
    """Either is right, as when it depends on which remedies the device has."""


@dataclass(frozen=True)
class LeftOut:
    """This logged value is missing, with a caveat. The rest is equal, and the batches are split."""

    name: str


@dataclass(frozen=True)
class InjectionLeft:
    """This entry of `state()` has seen the failed calls too, with a caveat. The rest is equal."""

    name: str


@dataclass(frozen=True)
class Accepted:
    """An option has allowed a result that differs, and the guard says so with this code."""

    code: str


@dataclass(frozen=True)
class Refused:
    """The step is mistaken, and an error with this word in it ends the run."""

    word: str


EQUAL, SPLIT, WHOLE = Equal(), Equal(split=True), Equal(split=False)


class Encoder(nn.Module):
    """Takes (rows, positions, FEATURES). It is deep and narrow, so that every remedy saves memory."""

    def __init__(self):
        super().__init__()
        sizes = (FEATURES, WIDTH, WIDTH, WIDTH, WIDTH, WIDTH)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(size, WIDTH), nn.Tanh()) for size in sizes))
        self.head = nn.Linear(WIDTH, CLASSES)
        for block in self.blocks:
            nn.init.orthogonal_(block[0].weight)  # Or every row would get nearly the same scores.

    def forward(self, x):
        return self.head(self.blocks(x).mean(1))


class Scenario(nn.Module):
    """A user's model. Under Lightning it is the LightningModule itself.

    The guard restores all that a step can reach. So keep what must survive a failed attempt in an object
    whose class name ends in "Logger", which it never looks into.
    """

    stage = "train"  # Or "validate", or "predict".
    batches = 3
    fault = Room(0.7)  # Or None.
    options = ()  # The guard's, as a mapping.
    right = EQUAL
    tolerance = 1e-9
    frameworks = ("guard", "lightning")

    def __init__(self, folder, is_guarded):
        super().__init__()
        self.folder, self.is_guarded = folder, is_guarded
        self.net = Encoder()
        before = set(vars(self))
        self.build()
        self.own_names = tuple(sorted(vars(self).keys() - before))

    def build(self):
        """Add layers and state."""

    def configure(self, optimizer):
        """Add what needs the optimizer."""

    def batch(self, index):
        """A mapping, in which "y" has one entry for each sample."""
        x = torch.randn(ROWS, POSITIONS, FEATURES) + torch.randn(ROWS, 1, FEATURES)
        return {"x": x, "y": torch.randperm(ROWS) % CLASSES}

    def before_batch(self, index, batch):
        """The user's loop, before the step. The Transformers Trainer has no place for it."""

    def step(self, batch):
        """Return the loss, or a mapping. Lightning also logs a mapping's scalars."""
        return self.loss(batch)

    def after_batch(self, optimizer):
        """The user's loop, after the update."""

    def state(self):
        """What to compare beside the state dict, the metrics and the files in `self.folder`."""
        return {name: getattr(self, name) for name in self.own_names}

    def loss(self, batch):
        return F.cross_entropy(self.net(batch["x"]), batch["y"])

    def log(self, name, value, **options):
        """Lightning's `log` takes this one's place."""

    def forward(self, **batch):
        return self.step(batch)
