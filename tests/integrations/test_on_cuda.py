"""Lightning, Accelerate and the Trainer on the emulated GPU: refused allocations, large batches and waits."""

from contextlib import ExitStack, nullcontext
from functools import partial

import accelerate
import lightning.pytorch as L
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import oomguard
from oomguard.testing import memory_limit
from tests import emucuda, runs
from tests.cuda.loops import host_batches, tagger
from tests.integrations import trainers
from tests.integrations.loops import accelerated, fresh_accelerator
from tests.integrations.modules import fit
from tests.runs import CallLogger
from tests.sweeps import sweep

pytestmark = [pytest.mark.cuda, pytest.mark.emulated, pytest.mark.usefixtures("device")]

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
PRECISIONS = [pytest.param(False, 1e-9, 2, id="float64"), pytest.param(True, 2e-4, 1, id="fp16")]


class Logging(L.LightningModule):
    def __init__(self, network, optimizer):
        super().__init__()
        self.network, self.make_optimizer = network, optimizer

    def training_step(self, batch):
        scores = self.network(batch[0])
        loss = nn.functional.cross_entropy(scores.flatten(0, 1), batch[1].flatten())
        self.log("loss", loss, on_epoch=True)
        self.log("size", scores.square().mean())
        return {"loss": loss, "scores": scores, "mean": scores.mean()}

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class ForTrainer(nn.Module):
    accepts_loss_kwargs = True

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, inputs, labels, num_items_in_batch=None, **_):
        return {"loss": runs.token_loss(self.network, (inputs, labels), reduction="sum") / num_items_in_batch}


def work(fp16, count):
    dtype = torch.float32 if fp16 else torch.float64
    return tagger(dtype), host_batches(count, dtype), SGD if fp16 else torch.optim.AdamW


def rows_of(batches):
    return [{"inputs": x, "labels": y} for batch in batches for x, y in zip(*batch, strict=True)]


@pytest.mark.parametrize(("fp16", "atol", "steps"), PRECISIONS)
def test_any_allocation_of_lightning_may_fail(fp16, atol, steps):
    model, batches, optimizer = work(fp16, steps)

    def run(guarded, limit=None):
        guard, options = oomguard.OOMGuard(wait=0), {"gradient_clip_val": 0.3}
        if fp16:
            scaler = torch.amp.GradScaler("cuda", init_scale=256)
            options["plugins"] = [L.plugins.MixedPrecision("16-mixed", "cuda", scaler)]
        with ExitStack() as stack:
            squeeze = LambdaCallback(
                on_train_start=lambda *_: stack.enter_context(limit),
                # What follows the last batch is Lightning's own reduction of the epoch's logs.
                on_train_batch_end=lambda trainer, *_: trainer.is_last_batch and stack.close(),
            )
            trainer = fit(Logging(model, optimizer), batches, *([guard, squeeze] * guarded), **options)
        return [trainer.lightning_module.state_dict(), trainer.callback_metrics["loss_epoch"]], guard

    assert sweep(run, atol if fp16 else 1e-7) > 50  # Lightning logs in float32.


@pytest.mark.parametrize(("fp16", "atol", "steps"), PRECISIONS)
def test_any_allocation_of_accelerate_may_fail(fp16, atol, steps):
    model, batches, optimizer = work(fp16, 2 * steps)
    options = {"optimizer": optimizer, "gradient_accumulation_steps": 2}
    if fp16:
        options |= {"mixed_precision": "fp16", "kwargs_handlers": [accelerate.GradScalerKwargs(256)]}

    def run(guarded, limit=None):
        trained = accelerated(model, batches, guard={"wait": 0} if guarded else None, limit=limit, **options)
        return trained.model.state_dict(), trained.guard

    assert sweep(run, atol) > 50


@pytest.mark.parametrize(("fp16", "atol", "steps"), PRECISIONS)
def test_any_allocation_of_the_trainer_may_fail(tmp_path, fp16, atol, steps):
    model, batches, _ = work(fp16, steps)

    def run(guarded, limit=None):
        class Squeeze(transformers.TrainerCallback):
            def on_train_begin(self, *_, **__):
                stack.enter_context(limit or nullcontext())

            def on_epoch_end(self, *_, **__):
                stack.close()

        options = {"per_device_train_batch_size": 8, "logging_strategy": "no", "fp16": fp16}
        given = {"callbacks": [Squeeze()]}
        trainer = trainers.trainer_for(ForTrainer(model), rows_of(batches), tmp_path, given=given, **options)
        trainer.remove_callback(transformers.PrinterCallback)
        if fp16:
            trainer.accelerator.scaler._init_scale = 256.0
        guard = oomguard.guard_trainer(trainer, wait=0) if guarded else None
        with ExitStack() as stack:
            trainer.train()
        return trainer.model.state_dict(), guard

    def sums_the_losses(error):
        """The Trainer's own loop does that, between the calls that the guard surrounds."""
        is_named = "_run_epoch`" in str(error) or "_inner_training_loop`" in str(error)
        return is_named and "library's own code" in str(error)

    assert sweep(run, atol, sums_the_losses) > 50


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def wide_work():
    """A batch of 48 MiB, for a room of 40."""
    model, inputs = nn.Linear(384, runs.CLASSES).double(), torch.randn(16, 1024, 384, dtype=torch.float64)
    return model, rows_of([(inputs, torch.randint(runs.CLASSES, (16, 1024)))])


@pytest.mark.parametrize("dataset", [list, Stream])
def test_a_prepared_loaders_batch_that_is_too_large_moves_part_by_part(dataset, caplog):
    def run(guarded):
        accelerator, model = fresh_accelerator(), nn.Linear(384, runs.CLASSES).double()
        model.load_state_dict(start.state_dict())
        model, optimizer, loader = accelerator.prepare(
            model, SGD(model.parameters()), DataLoader(dataset(rows), 16)
        )
        guard = oomguard.AccelerateGuard(accelerator, model, optimizer, wait=0)
        with memory_limit("40MiB") if guarded else nullcontext():
            for batch in loader:
                fields = batch["inputs"], batch["labels"]
                if guarded:
                    guard.backward(partial(runs.token_loss, model), fields)
                else:
                    runs.token_loss(model, fields).backward()
                (guard if guarded else optimizer).step()
        return model

    start, rows = wide_work()

    runs.assert_same_weights(run(guarded=True), run(guarded=False))
    assert sum("stays on the host" in line for line in runs.warnings_in(caplog)) == 1


def test_the_trainers_batch_that_is_too_large_moves_part_by_part(tmp_path):
    model, rows = wide_work()
    plain = trainers.fit(ForTrainer(model), rows, tmp_path)

    guarded = trainers.fit(ForTrainer(model), rows, tmp_path, guard={"wait": 0}, limit=memory_limit("40MiB"))

    trainers.assert_recovered(guarded, plain)


def test_an_offloaded_model_gets_its_parts_where_it_computes(device):
    model, (batch,) = nn.Sequential(*tagger(), nn.Dropout(0.5)).train(), host_batches(1, rows=1)
    model = accelerate.cpu_offload(model, execution_device=torch.device("cuda", 0))
    torch.manual_seed(3)
    with torch.no_grad():
        expected = model(batch[0].cuda())
    guard, places = oomguard.Guard(model, wait=0), CallLogger()

    def failing_at_its_end(part):
        places.append(part.device.type)
        scores = model(part)
        device.fail_in(0 if len(places) == 1 else None)
        return scores * 1

    torch.manual_seed(3)
    torch.testing.assert_close(guard.run(failing_at_its_end, batch[0]), expected, rtol=0, atol=0)
    assert places == ["cuda", "cuda"] and guard.stats.ooms == 1


def waits_in_lightning(*callbacks):
    counts = []
    note = LambdaCallback(on_train_batch_start=lambda *_: counts.append(emucuda.counters()["syncs"]))
    model, batches, optimizer = work(fp16=False, count=8)
    fit(Logging(model, optimizer), batches, *callbacks, note, gradient_clip_val=0.3)
    return torch.tensor(counts).diff()[2:]


@pytest.mark.parametrize(("size", "waits"), [(None, 0), (2, 4)])
def test_lightning_waits_once_for_each_part_with_logs_and_outputs(size, waits):
    added = waits_in_lightning(oomguard.OOMGuard(micro_batch_size=size)) - waits_in_lightning()

    assert added[[0, 1, 3, 4]].tolist() == [waits] * 4  # The one between repeats the check.


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        self.accelerator.backward(loss)
        return loss.detach() / 2


@pytest.mark.parametrize("kind", [transformers.Trainer, OwnStep])
@pytest.mark.parametrize(("size", "waits"), [(None, 0), (4, 5)])
def test_the_trainer_waits_once_for_each_part(tmp_path, kind, size, waits):
    """And once to compare the tensors that the Trainer holds."""

    def waits_in(guard):
        class Note(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                counts.append(emucuda.counters()["syncs"])

        counts, given = [], {"callbacks": [Note()]}
        trainers.fit(ForTrainer(model), rows_of(batches), tmp_path, guard=guard, kind=kind, given=given)
        return torch.tensor(counts).diff()[1:]

    model, batches, _ = work(fp16=False, count=10)

    assert (waits_in({"micro_batch_size": size}) - waits_in(None))[:2].tolist() == [waits] * 2
