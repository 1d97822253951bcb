"""The scenarios. Each class is one: `base.Scenario` has the defaults, and `test_scenarios.py` runs them all.

By default a scenario trains on three batches in 70% of the memory that it needs, on `Guard` and on
Lightning, and all that a user can see must equal an unguarded run without a limit.
"""

import itertools
import logging
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

from tests.runs import ONLY_SPLIT
from tests.scenarios.base import (
    CLASSES,
    EQUAL,
    POSITIONS,
    ROWS,
    SPLIT,
    WHOLE,
    WIDTH,
    Accepted,
    Encoder,
    EqualOrStops,
    InjectionLeft,
    LeftOut,
    Raised,
    Refused,
    Room,
    Scenario,
    Spare,
    Stops,
)

EVERY_FRAMEWORK = ("guard", "lightning", "accelerate", "fabric", "trainer")
STOPS_BEFORE_A_WRONG_SPLIT = Stops(naming=("strict=False", "micro_batch_size"))
BATCHES_SEEN = 0


def auroc(scores, labels):
    return torchmetrics.functional.auroc(scores.detach(), labels, "multiclass", num_classes=CLASSES)


def oom():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


# Losses that split exactly.


class Plain(Scenario):
    right, frameworks = SPLIT, EVERY_FRAMEWORK


class PlainValidation(Scenario):
    stage, frameworks = "validate", EVERY_FRAMEWORK

    def step(self, batch):
        scores = self.net(batch["x"])
        return {"loss": F.cross_entropy(scores, batch["y"]), "scores": scores}


class PlainPrediction(Scenario):
    stage = "predict"

    def step(self, batch):
        return self.net(batch["x"])


class Dice(Scenario):
    """A ratio of sums over the whole batch."""

    right, frameworks = SPLIT, EVERY_FRAMEWORK

    def step(self, batch):
        found, wanted = self.net(batch["x"]).sigmoid(), F.one_hot(batch["y"], CLASSES)
        return 1 - (2 * (found * wanted).sum() + 1) / (found.sum() + wanted.sum() + 1)


class DiceInValidation(Dice):
    stage, options, frameworks = "validate", ONLY_SPLIT, Scenario.frameworks


class RootOfMean(Scenario):
    right = SPLIT

    def step(self, batch):
        return (self.net(batch["x"])[:, 0] - batch["y"]).square().mean().sqrt()


class RootOfMeanInValidation(RootOfMean):
    stage, options = "validate", ONLY_SPLIT


class LoopOverImages(Scenario):
    """Each image's sum, divided by one count of the batch's boxes."""

    right = SPLIT

    def batch(self, index):
        boxes = torch.tensor([1, 2, 0, 1, 4, 3, 4, 2]).roll(index)
        return super().batch(index) | {"boxes": torch.arange(CLASSES) < boxes[:, None]}

    def sums(self, batch):
        pairs = zip(self.net(batch["x"]), batch["boxes"], strict=True)
        return [((scores - 1).square() * boxes).sum() for scores, boxes in pairs]

    def step(self, batch):
        return torch.stack(self.sums(batch)).sum() / batch["boxes"].sum()


class BoxesCountedInPython(LoopOverImages):
    """As in SSD."""

    def step(self, batch):
        return sum(self.sums(batch)) / max(1, sum(len(boxes.nonzero()) for boxes in batch["boxes"]))


class MeanOverImages(LoopOverImages):
    """As in RetinaNet, where each image is divided by its own count."""

    def step(self, batch):
        pairs = zip(self.sums(batch), batch["boxes"], strict=True)
        return sum(total / max(1, boxes.sum()) for total, boxes in pairs) / len(batch["y"])


class SamplerInsideAnImage(Scenario):
    """Faster R-CNN's `randperm` is no mixup, though its length may be that of a micro-batch."""

    fault, options, right = None, {"micro_batch_size": 1}, SPLIT

    def batch(self, index):
        return super().batch(index) | {"y": torch.arange(ROWS) % CLASSES}

    def step(self, batch):
        pairs = zip(self.net(batch["x"]), batch["y"], strict=True)
        return torch.stack([row[torch.randperm(int(y) + 1)].square().mean() for row, y in pairs]).mean()


class TermSwitchedOnLater(Scenario):
    batches, fault, options, right = 4, None, {"micro_batch_size": 4}, SPLIT

    def before_batch(self, index, batch):
        self.strength = (0, 0, 1, 2)[index]

    def step(self, batch):
        return self.loss(batch) + self.strength * self.net(batch["x"]).sum() / 100


class ManyPartsInBf16(Scenario):
    """A sum in bf16 stops growing once it is 256 times its terms."""

    batches, fault, options, right, tolerance = 1, None, {"micro_batch_size": 1}, SPLIT, 0.02

    def build(self):
        self.net = nn.Linear(2, 1, bias=False, dtype=torch.bfloat16)
        nn.init.zeros_(self.net.weight)

    def batch(self, index):
        return {"x": (torch.rand(384, 2) / 8 + 1).bfloat16(), "y": torch.full((384, 1), 3.0).bfloat16()}

    def step(self, batch):
        return F.mse_loss(self.net(batch["x"]).float(), batch["y"].float())


# Steps that a split would change.


class Contrastive(Scenario):
    right, frameworks = WHOLE, EVERY_FRAMEWORK

    def step(self, batch):
        first, second = (F.normalize(self.net(half)) for half in batch["x"].chunk(2, 1))
        return F.cross_entropy(first @ second.T, torch.arange(len(first), device=first.device))


class ContrastiveInValidation(Contrastive):
    stage, frameworks = "validate", Scenario.frameworks


class ContrastiveThatOnlyFitsSplit(Contrastive):
    options, right = ONLY_SPLIT, STOPS_BEFORE_A_WRONG_SPLIT


class ContrastiveInRoomForOneRow(Contrastive):
    fault, right, frameworks = Room(0.22), EqualOrStops(), Scenario.frameworks


class ContrastiveWithoutStrict(Contrastive):
    options, right = ONLY_SPLIT | {"strict": False}, Accepted("split_differs")
    frameworks = Scenario.frameworks


class ContrastiveInChosenMicroBatches(ContrastiveWithoutStrict):
    fault, options = None, {"micro_batch_size": 4}


class BatchNorm(Scenario):
    right = WHOLE

    def build(self):
        self.net.head = nn.Sequential(nn.BatchNorm1d(WIDTH), self.net.head)


class BatchNormThatOnlyFitsSplit(BatchNorm):
    options, right = ONLY_SPLIT, STOPS_BEFORE_A_WRONG_SPLIT


class Mixup(Scenario):
    right = WHOLE

    def step(self, batch):
        x, y = batch["x"], batch["y"]
        partner = torch.randperm(len(x), device=x.device)
        scores = self.net(0.7 * x + 0.3 * x[partner])
        return 0.7 * F.cross_entropy(scores, y) + 0.3 * F.cross_entropy(scores, y[partner])


class MixupBeforeTheStep(Scenario):
    """Each sample then carries its own mixed target."""

    right = SPLIT

    def before_batch(self, index, batch):
        partner, targets = torch.arange(ROWS).roll(index + 1), F.one_hot(batch["y"], CLASSES).double()
        batch.update(
            {name: 0.7 * rows + 0.3 * rows[partner] for name, rows in (("x", batch["x"]), ("y", targets))}
        )


class Teacher(Scenario):
    right, frameworks = SPLIT, EVERY_FRAMEWORK

    def build(self):
        self.teacher = Encoder().requires_grad_(False)

    def step(self, batch):
        with torch.no_grad():
            targets = self.teacher(batch["x"]).softmax(-1)
        return self.loss(batch) + F.kl_div(
            self.net(batch["x"]).log_softmax(-1), targets, reduction="batchmean"
        )


class MomentumEncoderMovedAfterTheStep(Teacher):
    frameworks = Scenario.frameworks

    @torch.no_grad()
    def after_batch(self, optimizer):
        for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            slow.lerp_(fast, 0.1)


class PaddedToTheLargest(Scenario):
    """As in torchvision's detectors. The one large image comes last."""

    fault, right = Room(0.4), WHOLE

    def lengths(self, index):
        return [POSITIONS - 16] * (ROWS - 1) + [POSITIONS]

    def batch(self, index):
        batch = super().batch(index)
        return batch | {"x": [x[:length] for x, length in zip(batch["x"], self.lengths(index), strict=True)]}

    def step(self, batch):
        return self.loss(batch | {"x": nn.utils.rnn.pad_sequence(batch["x"], batch_first=True)})


class PaddedFromTheSecondBatch(PaddedToTheLargest):
    """The first batch, whose images are all alike, splits exactly."""

    right = EQUAL

    def lengths(self, index):
        return super().lengths(index) if index else [POSITIONS] * ROWS


class TwoStepsUnderOneDecorator(Scenario):
    """Only the first splits exactly."""

    def before_batch(self, index, batch):
        self.step = self.centred if index % 2 else self.plain

    @torch.enable_grad()
    def plain(self, batch):
        return self.loss(batch)

    @torch.enable_grad()
    def centred(self, batch):
        return self.loss(batch | {"x": batch["x"] - batch["x"].mean(0)})


class Convolution(nn.Linear):
    def forward(self, nodes, edges):
        messages = super().forward(nodes).tanh()[edges[0]].tanh()
        return torch.zeros_like(nodes).index_add(0, edges[1], messages) / 8


class OneGraph(Scenario):
    """The edges index all the nodes, so a cut of the nodes puts them out of range."""

    batches, right = 2, EqualOrStops()

    def build(self):
        self.net = nn.ModuleList(Convolution(CLASSES, CLASSES) for _ in range(4))

    def batch(self, index):
        edges = torch.randint(64, (2, 1024))
        return {"x": torch.randn(64, CLASSES), "edges": edges, "y": torch.randint(CLASSES, (64,))}

    def step(self, batch):
        nodes = batch["x"]
        for layer in self.net:
            nodes = layer(nodes, batch["edges"])
        return F.cross_entropy(nodes, batch["y"])


class IgnoresItsArgument(Scenario):
    right = Refused("argument")

    def before_batch(self, index, batch):
        self.step = lambda part: self.loss(batch)


# State that the step changes.


class CountsSamples(Scenario):
    """A number on the module sets the learning rate."""

    frameworks = EVERY_FRAMEWORK

    def build(self):
        self.samples = 0

    def step(self, batch):
        self.samples += len(batch["y"])
        return self.loss(batch)

    def after_batch(self, optimizer):
        optimizer.param_groups[0]["lr"] = 2 / self.samples


class CountsInAHelper(Scenario):
    def build(self):
        self.schedule = SimpleNamespace(steps=0)

    def step(self, batch):
        self.schedule.steps += 1
        return self.loss(batch)

    def after_batch(self, optimizer):
        optimizer.param_groups[0]["lr"] = 0.25 / self.schedule.steps


class CountsFromAClassAttribute(Scenario):
    seen, batches = 0, 6

    def step(self, batch):
        self.seen += len(batch["y"])
        return self.loss(batch)

    def state(self):
        return {"seen": self.seen}


class AddsUpFromNone(Scenario):
    def build(self):
        self.total = self.labels = None

    def step(self, batch):
        total, labels = batch["x"].sum(), batch["y"]
        self.total = total if self.total is None else self.total + total
        self.labels = labels if self.labels is None else torch.cat([self.labels, labels])
        return self.loss(batch)


class MetricLogger:
    def __init__(self):
        self.count = 0


class CountsForEachOfManyClasses(Scenario):
    right = SPLIT

    def build(self):
        self.meters, self.counts = [MetricLogger() for _ in range(100)], dict.fromkeys(range(5000), 0)

    def step(self, batch):
        for label in batch["y"].tolist():
            self.meters[label].count += 1
            self.counts[label] += 1
        return self.loss(batch)

    def state(self):
        return {label: (self.meters[label].count, self.counts[label]) for label in range(CLASSES)}


class KeepsTheBestLoss(Scenario):
    batches, right = 6, EqualOrStops()

    def build(self):
        self.best, self.patience = 100.0, 0

    def step(self, batch):
        loss = self.loss(batch)
        self.patience = 0 if loss.item() < self.best else self.patience + 1
        self.best = min(self.best, loss.item())
        return loss


class MixesOnLaterBatches(Scenario):
    def before_batch(self, index, batch):
        self.mixes = index == 2

    def step(self, batch):
        x, y = batch["x"], F.one_hot(batch["y"], CLASSES).double()
        if self.mixes:
            x, y = 0.7 * x + 0.3 * x.flip(0), 0.7 * y + 0.3 * y.flip(0)
        return F.cross_entropy(self.net(x), y)


class RescalesByTheLargestValue(Scenario):
    def batch(self, index):
        batch = super().batch(index)
        batch["x"][3] *= 255 if index == 2 else 1
        return batch

    def step(self, batch):
        x = batch["x"]
        return F.cross_entropy(self.net(x / 255 if x.max() > 50 else x), batch["y"])


class KeepsItsFirstRows(Scenario):
    stage = "validate"

    def build(self):
        self.examples = None

    def step(self, batch):
        scores = self.net(batch["x"])
        self.examples = scores[:6].detach()
        return F.cross_entropy(scores, batch["y"])


class DrawsFromACycle(Scenario):
    right = Stops()

    def build(self):
        self.extra = self.endless([torch.ones(1), torch.zeros(1), torch.ones(1)])
        for _ in range(4):
            next(self.extra)

    def endless(self, items):
        return itertools.cycle(items)

    def step(self, batch):
        return next(self.extra).item() * self.loss(batch)

    def state(self):
        return {}


class DrawsFromAGenerator(DrawsFromACycle):
    def endless(self, items):
        while True:
            yield from items


class ContrastiveTermSwitchedOff(Scenario):
    right = SPLIT

    def step(self, batch):
        scores = self.net(batch["x"])
        return F.cross_entropy(scores, batch["y"]) + 0.0 * (scores @ scores.T).logsumexp(1).mean()


class CountsInAClosure(Scenario):
    def build(self):
        steps = 0

        def step(batch):
            nonlocal steps
            steps += 1
            return self.loss(batch)

        self.step, self.state = step, lambda: {"steps": steps}


class CountsInAGlobal(Scenario):
    def build(self):
        global BATCHES_SEEN
        BATCHES_SEEN = 0

    def step(self, batch):
        global BATCHES_SEEN
        BATCHES_SEEN += 1
        return self.loss(batch) / BATCHES_SEEN

    def state(self):
        return {"batches": BATCHES_SEEN}


class CountsInTheEncoder(Contrastive):
    """Recomputed blocks must not count."""

    fault, frameworks = Room(0.9), Scenario.frameworks

    def build(self):
        self.calls = calls = SimpleNamespace(count=0)

        class Counting(nn.Tanh):
            def forward(self, x):
                calls.count += 1
                return super().forward(x)

        self.net.blocks[0][1] = Counting()


class CountsInAnEncoderThatNeedsChunks(CountsInTheEncoder):
    fault, right = Room(0.7), EqualOrStops()


class AnnealsAWeight(BatchNorm):
    """The batch stays whole, so only failed attempts could count."""

    def build(self):
        super().build()
        self.weight = 0.0

    def step(self, batch):
        self.weight += 0.25
        return self.weight * self.loss(batch)


class AnnealsATermInMicroBatches(Scenario):
    fault, options, right = None, {"micro_batch_size": 4, "strict": "verified"}, SPLIT

    def build(self):
        self.calls = 0

    def step(self, batch):
        self.calls += 1
        return self.loss(batch) + 0.01 * self.calls * self.net(batch["x"]).square().mean()


class FillsAQueue(Scenario):
    """As in MoCo."""

    def build(self):
        self.register_buffer("queue", torch.zeros(2 * ROWS, CLASSES))
        self.pointer = 0

    def step(self, batch):
        scores = self.net(batch["x"])
        loss = F.cross_entropy(scores, batch["y"]) + (scores @ self.queue.clone().T).square().mean()
        places = (self.pointer + torch.arange(len(scores), device=scores.device)) % len(self.queue)
        self.queue[places] = scores.detach()
        self.pointer += len(scores)
        return loss


class StepsTheScheduler(Scenario):
    def configure(self, optimizer):
        self.decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step(self, batch):
        loss = self.loss(batch)
        self.decay.step()
        return loss


class StepsTheSchedulerAndOnlyFitsSplit(StepsTheScheduler):
    options, right = ONLY_SPLIT, EqualOrStops()


class FlagsALossThatIsNotFinite(Scenario):
    """One row has no label, so its loss is NaN only when it runs alone."""

    def build(self):
        self.health = SimpleNamespace(diverged=False)

    def batch(self, index):
        batch = super().batch(index)
        batch["y"][2] = -100
        return batch

    def step(self, batch):
        loss = self.loss(batch)
        if not loss.isfinite():
            self.health.diverged = True
        return loss


class DecaysABankTooLargeToCopy(Scenario):
    """The failed attempt has changed it already."""

    right = EqualOrStops()

    def build(self):
        self.register_buffer("bank", torch.ones(2**18))

    def step(self, batch):
        self.bank.mul_(0.5)
        return self.loss(batch)


class AppendsLosses(Scenario):
    def build(self):
        self.losses = []

    def step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss.detach())
        return loss


class AppendsLossesAsNumbers(AppendsLosses):
    def step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        return loss


class AppendsLossesInValidation(AppendsLosses):
    stage = "validate"


class AppendsNumbersInValidation(AppendsLossesAsNumbers):
    stage, frameworks = "validate", EVERY_FRAMEWORK


class AppendsPredictions(Scenario):
    stage = "validate"

    def build(self):
        self.scores, self.labels = [], []

    def step(self, batch):
        scores = self.net(batch["x"])
        self.scores.append(scores.cpu())
        self.labels += scores.argmax(1).tolist()


# Logged and returned values.


class MeanMetricOfTheLoss(Scenario):
    """As in the common Hydra template. Only the last batch is long enough to fail."""

    def build(self):
        self.mean = torchmetrics.MeanMetric()

    def batch(self, index):
        batch = super().batch(index)
        return batch if index == self.batches - 1 else batch | {"x": batch["x"][:, :8].clone()}

    def step(self, batch):
        loss = self.loss(batch)
        self.mean(loss)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss


class MeanMetricInValidation(MeanMetricOfTheLoss):
    stage = "validate"


class AccuracyMetric(Scenario):
    right = SPLIT

    def build(self):
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)

    def step(self, batch):
        scores = self.net(batch["x"])
        self.accuracy.update(scores, batch["y"])
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return F.cross_entropy(scores, batch["y"])


class CountsAndSums(Scenario):
    right = SPLIT

    def step(self, batch):
        scores, y = self.net(batch["x"]), batch["y"]
        summed = F.cross_entropy(scores, y, reduction="sum")
        return {"loss": F.cross_entropy(scores, y), "wrong": (scores.argmax(1) != y).sum(), "summed": summed}


class CountsAndSumsInValidation(CountsAndSums):
    stage, options = "validate", ONLY_SPLIT


class TermsWithOwnDenominators(LoopOverImages):
    def step(self, batch):
        scores, boxes = self.net(batch["x"]), batch["boxes"]
        classes, places = F.cross_entropy(scores, batch["y"]), (scores.square() * boxes).sum() / boxes.sum()
        return {"loss": classes + places, "classes": classes.detach(), "places": places.detach()}


class MisleadingNames(Scenario):
    """A mean that is called a count, and a sum that is called a mean."""

    right = SPLIT

    def step(self, batch):
        scores = self.net(batch["x"])
        sizes = scores.detach().square()
        return {"loss": F.cross_entropy(scores, batch["y"]), "count_loss": sizes.mean(), "mean": sizes.sum()}


class MisleadingNamesInValidation(MisleadingNames):
    stage, options = "validate", ONLY_SPLIT


class LogsAuroc(Scenario):
    """No formula gives it from the parts."""

    right = LeftOut("auroc")

    def step(self, batch):
        scores = self.net(batch["x"])
        self.log("auroc", auroc(scores, batch["y"]))
        return F.cross_entropy(scores, batch["y"])


class AurocInValidation(Scenario):
    """Here it is a result, and may not be left out."""

    stage, right = "validate", WHOLE

    def step(self, batch):
        return {"auroc": auroc(self.net(batch["x"]), batch["y"])}


# Files.


class SavesEachBatch(Scenario):
    stage, right = "predict", WHOLE

    def before_batch(self, index, batch):
        self.path = self.folder / f"{index}.pt"

    def step(self, batch):
        torch.save(self.net(batch["x"]).cpu(), self.path)


class AppendsToAFile(Scenario):
    stage, right = "predict", WHOLE

    def write(self, values):
        with open(self.folder / "rows.txt", "a") as file:
            file.writelines(f"{value:.4f}\n" for value in values.tolist())

    def step(self, batch):
        scores = self.net(batch["x"])
        self.write(scores[:, 0])
        return scores


class AppendsToAFileAndOnlyFitsSplit(AppendsToAFile):
    options, right = ONLY_SPLIT, Stops()


class AppendsToAFileBeforeItFails(AppendsToAFile):
    right = Stops()

    def step(self, batch):
        self.write(batch["x"][:, 0, 0])
        return self.net(batch["x"])


class AppendsToAFileInTraining(AppendsToAFile):
    """The failure may come before the write, or in the backward pass."""

    stage, right = "train", EqualOrStops()

    def step(self, batch):
        return F.cross_entropy(super().step(batch), batch["y"])


class PrintsAndKeepsALog(Scenario):
    """Neither counts as writing a file."""

    right = SPLIT

    def configure(self, optimizer):
        self.diary = logging.Logger("diary")
        self.diary.addHandler(logging.FileHandler(self.folder.with_name("diary.log")))

    def step(self, batch):
        print("A step begins.")
        self.diary.warning("A step begins.")
        return self.loss(batch)


# How people try the guard.


class RaisesAboveASize(Scenario):
    fault, right, frameworks = Raised(), InjectionLeft("sizes"), EVERY_FRAMEWORK

    def build(self):
        self.sizes = []

    def step(self, batch):
        self.sizes.append(len(batch["y"]))
        if self.is_guarded and len(batch["y"]) > ROWS // 2:
            raise oom()
        return self.loss(batch)


class RaisesAboveASizeInValidation(RaisesAboveASize):
    stage, frameworks = "validate", Scenario.frameworks


class RaisesOnTheSecondCall(Scenario):
    fault, right = Raised(), InjectionLeft("calls")

    def build(self):
        calls = 0

        def step(batch):
            nonlocal calls
            calls += 1
            if self.is_guarded and calls == 2:
                raise oom()
            return self.loss(batch)

        self.step, self.state = step, lambda: {"calls": calls}


class RaisesAndNotesNothing(Scenario):
    fault, right = Raised(), SPLIT

    def step(self, batch):
        if self.is_guarded and len(batch["y"]) > ROWS // 2:
            raise oom()
        return self.loss(batch)


# With no OOM, nothing changes.


class Healthy(Scenario):
    fault, right, frameworks = None, WHOLE, EVERY_FRAMEWORK


class HealthyAndWritesAFile(AppendsToAFileInTraining):
    fault, right = None, WHOLE


class LargeUnusedMetric(Scenario):
    fault, right = Spare(2**18), WHOLE

    def build(self):
        self.confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=512)


class LargeMemoryBank(Scenario):
    fault, right = Spare(2**18), WHOLE

    def build(self):
        self.register_buffer("bank", torch.zeros(2**16, CLASSES))

    def step(self, batch):
        scores = self.net(batch["x"])
        self.bank[: len(scores)] = scores.detach()
        return F.cross_entropy(scores, batch["y"])


class ValidationStepSetToNone(Scenario):
    fault, frameworks, validation_step = None, ("lightning",), None


class ReadsBackItsLog(Scenario):
    fault, frameworks = None, ("lightning",)

    def build(self):
        self.read = []

    def step(self, batch):
        loss = self.loss(batch)
        self.log("now", loss)
        self.read.append(self.trainer.callback_metrics.get("now"))
        return loss
