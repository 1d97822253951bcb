import copy
import csv
import json
import pickle

import lightning.pytorch as L
import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset

from oomguard import OOMGuard, OutOfRemedies
from tests import runs
from tests.integrations.modules import Steps, Tagger, assert_same_fit, fit, loader, trainer_with
from tests.runs import CLASSES, EXACT, padded_batches, room_for, warnings_in
from tests.splitting.models import deep


class OldTagger(Steps, pytorch_lightning.LightningModule):
    pass


@pytest.mark.parametrize(("kind", "namespace"), [(Tagger, L), (OldTagger, pytorch_lightning)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate_grad_batches": 3, "gradient_clip_val": 0.05},
        {"gradient_clip_val": 0.005, "gradient_clip_algorithm": "value", "precision": "64-true"},
    ],
)
def test_fit_ends_with_the_weights_of_a_run_without_a_limit(device, kind, namespace, options):
    module, batches, guard = kind(), [*padded_batches(6, 16), *padded_batches(1, 11)], OOMGuard()
    options = options | {"namespace": namespace, "max_epochs": 2}

    with pytest.raises(torch.OutOfMemoryError):
        fit(module, batches, limit=room_for(6, module.network, batches[0]), **options)
    guarded = fit(module, batches, guard, limit=room_for(6, module.network, batches[0]), **options)

    assert_same_fit(guarded, fit(module, batches, **options))
    assert guard.stats.ooms and guard.stats.exact and guard.stats.remedies == ("split",)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
def test_precision_plugins(device, precision):
    class Plain(Tagger):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    def options():
        if precision != "16-mixed":
            return {"precision": precision}
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)  # Lightning would choose bf16 on a CPU.
        return {"plugins": [L.plugins.MixedPrecision("16-mixed", "cpu", scaler)]}

    module, guard = Plain().float(), OOMGuard()
    batches = [(inputs.float(), labels) for inputs, labels in padded_batches(4, 32)]
    limit = room_for(9, module.network, batches[0])

    guarded = fit(module, batches, guard, limit=limit, gradient_clip_val=0.1, **options())

    plain = fit(module, batches, gradient_clip_val=0.1, **options())
    assert_same_fit(guarded, plain, rtol=0.02, atol=0.004)
    assert guarded.precision_plugin.state_dict() == plain.precision_plugin.state_dict()
    assert guard.stats.ooms and guard.stats.exact


def test_an_oom_late_in_a_schedule_is_told_once_and_changes_nothing(device, caplog):
    class Scheduled(Tagger):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=40)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    class Record(L.Callback):
        def __init__(self, squeeze):
            self.squeeze, self.rates = squeeze, []

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.rates.append((batch_idx, trainer.optimizers[0].param_groups[0]["lr"]))
            if batch_idx == 30 and self.squeeze:
                device.set_capacity(device.live() + self.squeeze)

    module, batches = Scheduled(), padded_batches(40, 32)
    needed = device.needed_by(lambda: runs.token_loss(copy.deepcopy(module.network), batches[0]).backward())
    squeezed, free = Record(int(0.68 * needed)), Record(0)

    plain = fit(module, batches, free)
    assert_same_fit(fit(module, batches, squeezed, OOMGuard()), plain)
    assert squeezed.rates == free.rates
    (message,) = warnings_in(caplog)
    assert "at step 30 (batch of 32 x 40" in message and "2 x 16" in message


class Spy(L.Callback):
    """Notes each hook with what it can see."""

    def __init__(self):
        self.seen = []

    def note(self, hook, module, *values):
        gradients = [p.grad.sum().item() for p in module.parameters() if p.grad is not None]
        self.seen.append((hook, [float(value) for value in values] + gradients))

    def on_before_zero_grad(self, trainer, module, optimizer):
        self.note("zero_grad", module)

    def on_before_backward(self, trainer, module, loss):
        self.seen.append(("before_backward", [loss.item()]))

    def on_after_backward(self, trainer, module):
        self.note("after_backward", module)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.note("step", module)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        rows = len(batch[0]), len(outputs["scores"])
        self.note("end", module, outputs["loss"], outputs["scores"].sum(), *rows, trainer.global_step)


def test_hooks_run_once_and_see_the_whole_batch(device):
    class WithScores(Tagger):
        def training_step(self, batch, batch_idx):
            return {
                "loss": super().training_step(batch, batch_idx),
                "scores": self.network(batch[0]).detach(),
            }

    module, batches, guard, spies = WithScores(), padded_batches(5, 16), OOMGuard(), (Spy(), Spy())
    limit = room_for(9, module.network, batches[0])

    fit(module, batches, spies[0], guard, limit=limit, accumulate_grad_batches=2)
    fit(module, batches, spies[1], accumulate_grad_batches=2)

    hooks, values = zip(*spies[0].seen, strict=True)
    expected_hooks, expected_values = zip(*spies[1].seen, strict=True)
    assert guard.stats.ooms and hooks == expected_hooks
    torch.testing.assert_close(values, expected_values, **EXACT)


class Logging(Tagger):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)
        self.count = torchmetrics.SumMetric()
        self.kept = []

    def training_step(self, batch, batch_idx):
        scores = self.network(batch[0])
        self.accuracy(scores[:, 0], batch[1][:, 0])
        self.count.update(len(scores))
        self.kept.append(scores[:, 0, 0].detach().clone())
        loss = torch.nn.functional.cross_entropy(scores.flatten(0, 1), batch[1].flatten())
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log("item", loss.item())
        self.log("mean", scores.mean(), on_epoch=True, batch_size=len(scores))
        self.log("fixed", scores.mean(), on_epoch=True, batch_size=7)
        self.log_dict({"rows": float(len(scores)), "total": scores.sum()}, reduce_fx="sum", on_epoch=True)
        self.log("largest", scores.max(), reduce_fx=torch.max)
        self.log("least", scores.min(), reduce_fx="min")
        return loss


def test_logged_values_and_metrics_are_the_whole_batches(device):
    module, batches, guard = Logging(), [*padded_batches(3, 32), *padded_batches(1, 23)], OOMGuard()

    guarded = fit(module, batches, guard, limit=room_for(12, module.network, batches[0]))

    plain = fit(module, batches)
    assert_same_fit(guarded, plain, rtol=1e-6, atol=1e-7)  # Lightning and torchmetrics keep float32.
    assert guard.stats.ooms and guarded.lightning_module.count.compute() == 3 * 32 + 23
    torch.testing.assert_close(
        torch.cat(guarded.lightning_module.kept), torch.cat(plain.lightning_module.kept)
    )


def test_only_validation_is_split_when_only_it_does_not_fit(device):
    module, batches, large, guard = Tagger(), padded_batches(3, 4), padded_batches(2, 90), OOMGuard()

    guarded = fit(
        module, batches, guard, validation=large, limit=room_for(25, module.network, large[0]), max_epochs=2
    )

    assert_same_fit(guarded, fit(module, batches, validation=large, max_epochs=2))
    assert guard.stats.ooms and guard.stats.micro_batch_size == 4 and guard.stats.remedies == ()


@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
def test_evaluation_with_several_loaders(device, entry):
    module, guard = Tagger(), OOMGuard()
    loaders = [loader(padded_batches(2, 61)), loader(padded_batches(2, 3))]
    expected = getattr(trainer_with(), entry)(module, loaders)

    with room_for(16, module.network, padded_batches(1, 16)[0]):
        result = getattr(trainer_with(guard), entry)(module, loaders)

    torch.testing.assert_close(result, expected, **EXACT)
    assert guard.stats.ooms


def test_a_stream_is_read_once_an_epoch(device):
    class Stream(IterableDataset):
        opened = 0

        def __iter__(self):
            self.opened += 1
            yield from batches

    module, batches, guard, stream = Tagger(), padded_batches(4, 16), OOMGuard(), Stream()
    trainer = trainer_with(guard, max_epochs=2)

    with room_for(5, module.network, batches[0]):
        trainer.fit(copy.deepcopy(module), DataLoader(stream, batch_size=None))

    runs.assert_same_weights(trainer.lightning_module, fit(module, batches, max_epochs=2).lightning_module)
    assert guard.stats.ooms and stream.opened == 2


def test_a_step_that_returns_none_is_skipped_as_usual(device):
    class Skipping(Tagger):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return None if batch_idx % 2 else loss

    module, batches, guard = Skipping(), padded_batches(5, 16), OOMGuard()

    guarded = fit(module, batches, guard, limit=room_for(5, module.network, batches[0]))

    runs.assert_same_weights(guarded.lightning_module, fit(module, batches).lightning_module)
    assert guard.stats.ooms and guard.stats.exact and guarded.global_step == 5


def test_a_skipped_batch_does_not_apply_the_last_gradient_again(device):
    module, guard = Tagger(), OOMGuard(on_failure="skip")
    first, last = padded_batches(2, 4)
    limit = room_for(4, module.network, first)

    guarded = fit(module, [first, *padded_batches(1, 2, positions=4000), last], guard, limit=limit)

    runs.assert_same_weights(guarded.lightning_module, fit(module, [first, last]).lightning_module)
    assert guard.stats.skipped_batches == 1 and not guard.stats.exact


def test_a_batch_too_large_to_transfer_moves_in_parts(device):
    class Widening(Tagger):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0].repeat(1, 1, 30)[..., :6], batch[1]

    module, batches, guard = Widening(), padded_batches(3, 32), OOMGuard()

    guarded = fit(module, batches, guard, limit=room_for(24, module.network, batches[0]))

    assert_same_fit(guarded, fit(module, batches))
    assert "in transfer" in guard.report()


def test_a_transfer_hook_that_wrote_into_its_batch_is_not_run_again(device):
    class Scaling(Tagger):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0].div_(2).repeat(1, 1, 30)[..., :6], batch[1]

    module, batches = Scaling(), padded_batches(1, 32)

    with pytest.raises(OutOfRemedies, match=r"transfer hook changed batch\[0\] in place"):
        fit(module, batches, OOMGuard(), limit=room_for(24, module.network, batches[0]))


def test_a_logged_mean_leaves_out_a_part_without_targets(caplog):
    class Scoring(Tagger):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", runs.token_loss(self.network, batch))

    module, batches = Scoring(), padded_batches(1, 8)
    batches[0][1][:4] = -100

    (logged,) = trainer_with(OOMGuard(micro_batch_size=4)).validate(module, loader(batches), verbose=False)

    assert logged["val_loss"] == pytest.approx(runs.token_loss(module.network, batches[0]).item())
    assert not warnings_in(caplog)


def test_lbfgs_has_its_closure_guarded(device):
    class Searching(Tagger):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3, history_size=2)

    module, batches, guard = Searching(), padded_batches(2, 32), OOMGuard()

    guarded = fit(module, batches, guard, limit=room_for(14, module.network, batches[0]))

    assert_same_fit(guarded, fit(module, batches))
    assert guard.stats.ooms


def test_the_module_can_be_pickled_and_copied_during_the_run():
    class Copier(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.copies = copy.deepcopy(module), pickle.loads(pickle.dumps(module))

    copier = Copier()

    trainer = fit(Tagger(), padded_batches(1, 8), copier, OOMGuard(micro_batch_size=4))

    for duplicate in copier.copies:
        runs.assert_same_weights(duplicate, trainer.lightning_module)


@pytest.mark.parametrize("fails", [False, True])
def test_every_patch_is_undone(device, fails):
    def patched_names(trainer):
        loop = trainer.fit_loop.epoch_loop
        owners = [trainer.strategy, trainer.precision_plugin, loop.automatic_optimization, loop._results]
        owners += [*trainer.optimizers, *trainer.lightning_module.modules()]
        return [
            {name for name in vars(owner) if callable(getattr(type(owner), name, None))} for owner in owners
        ]

    module, batches, guard = Tagger(), padded_batches(2, 16, 4000 if fails else 40), OOMGuard()
    trainer = trainer_with(guard)

    with room_for(5, module.network, padded_batches(1, 5)[0]):
        if fails:
            with pytest.raises(OutOfRemedies):
                trainer.fit(module, loader(batches))
        else:
            trainer.fit(module, loader(batches))

    assert guard.stats.ooms and not any(patched_names(trainer))
    assert pickle.loads(pickle.dumps(guard)).stats == guard.stats


def test_the_state_goes_into_checkpoints_as_plain_data(device, tmp_path):
    module, batches, first, second = (
        Tagger(),
        padded_batches(4, 16),
        OOMGuard(grow=False),
        OOMGuard(grow=False),
    )
    trainer = fit(module, batches, first, limit=room_for(5, module.network, batches[0]))
    trainer.save_checkpoint(tmp_path / "last.ckpt")

    stored = torch.load(tmp_path / "last.ckpt", weights_only=True)["callbacks"]["OOMGuard"]
    trainer_with(second, max_epochs=2).fit(Tagger(), loader(batches), ckpt_path=tmp_path / "last.ckpt")

    assert stored == json.loads(json.dumps(stored)) and stored["version"] == 2
    assert second.stats == first.stats and second.stats.micro_batch_size < 16


def test_figures_reach_the_loggers_and_the_report_ends_the_run(device, tmp_path, caplog):
    module, batches, guard, logger = Tagger(), padded_batches(3, 16), OOMGuard(), CSVLogger(tmp_path)

    fit(module, batches, guard, limit=room_for(5, module.network, batches[0]), logger=logger)

    with open(f"{logger.log_dir}/metrics.csv") as file:
        last = [row for row in csv.DictReader(file) if row["oomguard/ooms"]][-1]
    assert int(last["oomguard/ooms"]) == guard.stats.ooms > 0
    assert int(last["oomguard/micro_batch_size"]) == guard.stats.micro_batch_size
    assert guard.report() in caplog.messages


def test_a_step_that_fetches_its_own_batches_is_refused():
    class Fetching(Tagger):
        def training_step(self, dataloader_iter):
            raise AssertionError("must not start")

    with pytest.raises(ValueError, match="dataloader_iter"):
        fit(Fetching(), padded_batches(1, 2), OOMGuard())


def test_weight_averaging_ends_with_an_epoch_that_trains_nothing():
    module, batches = Tagger(), padded_batches(3, 8)
    module.network.insert(1, torch.nn.BatchNorm1d(runs.POSITIONS).double())

    def averaged(*callbacks):
        averaging = L.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None)
        return fit(module, batches, averaging, *callbacks, max_epochs=3)

    assert_same_fit(averaged(OOMGuard()), averaged())


def test_a_progress_bars_thread_finds_its_callback_during_backward():
    class Looking(Tagger):
        def backward(self, loss):
            found.append(self.trainer.progress_bar_callback)
            loss.backward()

    found, bar = [], L.callbacks.TQDMProgressBar(refresh_rate=0)

    fit(Looking(), padded_batches(1, 2), OOMGuard(), bar, enable_progress_bar=True)

    assert found == [bar]


def test_a_callback_that_is_added_in_mid_run_has_its_hooks_called_once(device):
    calls = []

    class Late(L.Callback):
        def on_before_backward(self, trainer, *_):
            calls.append(("before", trainer.global_step))

        def on_after_backward(self, trainer, *_):
            calls.append(("after", trainer.global_step))

    class Adding(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                trainer.callbacks.append(Late())

    module, batches, guard = Tagger(), runs.padded_batches(3, 16), OOMGuard()

    guarded = fit(module, batches, guard, Adding(), limit=runs.room_for(4, module.network, batches[0]))

    assert guard.stats.ooms and calls == [("before", 1), ("after", 1), ("before", 2), ("after", 2)]
    assert_same_fit(guarded, fit(module, batches))


def test_one_guard_through_two_fits_and_a_test(device):
    def run(*guards):
        own = copy.deepcopy(module)
        for _ in range(2):
            trainer_with(*guards).fit(own, loader(batches))
        return own, trainer_with(*guards).test(own, loader(batches), verbose=False)[0]

    module, batches, guard = Tagger(), padded_batches(3, 32), OOMGuard()

    with room_for(12, module.network, batches[0]):
        guarded, result = run(guard)

    plain, expected = run()
    runs.assert_same_weights(guarded, plain)
    assert guard.stats.ooms and result == pytest.approx(expected)


@pytest.mark.parametrize("last_step", [2, 9])
def test_only_the_whole_batch_decides_whether_the_trainer_should_stop(device, last_step):
    class Wary(Tagger):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            if loss.isnan() or batch_idx == last_step:
                self.trainer.should_stop = True
            return loss

    module, batches, guard = Wary(), padded_batches(5, 16), OOMGuard()
    module.network = deep()
    batches[1][1][:8] = -100  # Alone, these rows have a loss of NaN.

    guarded = fit(module, batches, guard, limit=room_for(10, module.network, batches[0]))

    assert_same_fit(guarded, fit(module, batches))
    assert guard.stats.ooms and guard.stats.exact and guarded.global_step == min(last_step + 1, 5)


def test_ctrl_c_in_a_split_step_ends_the_run_and_its_patches(monkeypatch):
    class Interrupted(Tagger):
        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                raise KeyboardInterrupt
            return super().training_step(batch, batch_idx)

    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would ignore Ctrl-C from here on.
    trainer = trainer_with(OOMGuard(micro_batch_size=4))

    with pytest.raises(SystemExit):
        trainer.fit(Interrupted(), loader(padded_batches(3, 8)))

    assert (
        trainer.interrupted and trainer.global_step == 1 and "batch_to_device" not in vars(trainer.strategy)
    )
