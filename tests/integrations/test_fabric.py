import csv

import lightning.fabric
import lightning_fabric
import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import DataParallelStrategy, DeepSpeedStrategy, FSDPStrategy, XLAStrategy
from torch import nn

from oomguard import FabricGuard, OutOfRemedies
from oomguard.integrations.fabric import internals
from tests import runs
from tests.integrations.fabrics import woven
from tests.runs import network, padded_batches, room_for

both_packages = pytest.mark.parametrize("package", [lightning.fabric, lightning_fabric])
CHANGED = "Fabric has changed. Update oomguard/integrations/fabric/internals.py."


def on_cpu(**options):
    return Fabric(accelerator="cpu", **options)


@both_packages
@pytest.mark.parametrize("window", [1, 3])
def test_the_loop_ends_with_the_weights_of_a_run_without_a_limit(device, package, window):
    model, batches = network(), [*padded_batches(5, 16), *padded_batches(1, 11)]
    fabric, limit = package.Fabric(accelerator="cpu"), room_for(5, model, batches[0])

    guarded = woven(fabric, model, batches, guard={}, limit=limit, window=window)

    guarded.assert_same_as(woven(fabric, model, batches, window=window))
    assert guarded.guard.stats.ooms and "Result: exact." in guarded.guard.report()


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
def test_precision_plugins_and_their_scaler(device, precision):
    def run(**options):
        if precision == "16-mixed":  # Asked for by name, Fabric gives bf16 on a CPU.
            scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
            fabric = on_cpu(plugins=MixedPrecision(precision, "cpu", scaler))
        else:
            fabric = on_cpu(precision=precision)
        trained = woven(fabric, model, batches, optimizer=lambda p: torch.optim.SGD(p, lr=1.0), **options)
        return trained, fabric.strategy.precision.state_dict()

    model = network().float()
    batches = [(inputs.float(), labels) for inputs, labels in padded_batches(6, 32)]

    (guarded, scale), (plain, expected_scale) = run(guard={}, limit=room_for(9, model, batches[0])), run()

    guarded.assert_same_as(plain, rtol=0.02, atol=3e-3)
    # The report says so only if the guard's own backward pass, which checks the loss, was let through.
    assert scale == expected_scale and guarded.guard.stats.ooms and "Result: exact." in guarded.guard.report()


def test_a_coupled_loss_is_noticed_under_mixed_precision(device):
    def loss(part):
        """The value adds up over the samples, and only the gradient shows that they are coupled."""
        outputs = model(part[0]).mean(1)
        coupled = 100 * (outputs - outputs.mean(0)).square().mean()
        return runs.token_loss(model, part) + (coupled - coupled.detach())

    fabric, plain = on_cpu(precision="bf16-mixed"), network().float()
    model = fabric.setup(plain)
    inputs, labels = padded_batches(1, 32)[0]
    guard = FabricGuard(fabric, model, micro_batch_size=8)

    guard.backward(loss, (inputs.float() + 3 * torch.randn(32, 1, runs.FEATURES), labels))

    assert not guard.stats.exact


def test_several_models_and_optimizers_under_one_guard(device):
    def run(guarded, limit):
        torch.manual_seed(1)
        fabric, stem, head = on_cpu(), network(), nn.Linear(runs.CLASSES, runs.CLASSES).double()
        (stem, first), (head, second) = (fabric.setup(m, runs.adamw(m.parameters())) for m in (stem, head))
        both = nn.Sequential(stem, head)
        guard = FabricGuard(fabric, both) if guarded else None
        with limit:
            for batch in batches:
                if guard:
                    guard.backward(lambda part: runs.token_loss(both, part), batch)
                else:
                    fabric.backward(runs.token_loss(both, batch))
                for optimizer in (first, second):
                    guard.step(optimizer) if guard else optimizer.step()
                    optimizer.zero_grad()
        return both, guard

    batches = padded_batches(3, 16)

    model, guard = run(True, room_for(5, network(), batches[0]))

    runs.assert_same_weights(model, run(False, device.free(2**30))[0])
    assert guard.stats.ooms


def test_the_state_goes_through_save_and_load(device, tmp_path):
    fabric, model, batches = on_cpu(), network(), padded_batches(2, 16)
    first = woven(fabric, model, batches, guard={}, limit=room_for(5, model, batches[0]))
    fabric.save(tmp_path / "run.ckpt", {"model": first.model, "guard": first.guard})
    second = woven(fabric, model, [], guard={})

    fabric.load(tmp_path / "run.ckpt", {"model": second.model, "guard": second.guard})

    assert first.guard.stats.ooms and second.guard.state_dict() == first.guard.state_dict()


def test_a_stopped_run_leaves_a_checkpoint_that_fabric_loads(device, tmp_path):
    fabric, model, batches = on_cpu(), network(), padded_batches(2, 4)
    options, hopeless = {"checkpoint_dir": tmp_path}, padded_batches(1, 4, positions=40_000)
    with pytest.raises(OutOfRemedies) as stop:
        woven(fabric, model, batches + hopeless, guard=options, limit=device.free(2**19))
    expected, fresh = woven(fabric, model, batches), woven(fabric, model, [], guard={})

    rest = fabric.load(stop.value.checkpoint, {"model": fresh.model, "guard": fresh.guard})
    fresh.optimizer.load_state_dict(rest["optimizers"][0])

    runs.assert_same_weights(fresh.model, expected.model)
    torch.testing.assert_close(
        fresh.optimizer.state_dict()["state"], expected.optimizer.state_dict()["state"]
    )
    assert fresh.guard.stats.ooms


def test_a_host_limit_stops_the_run():
    with pytest.raises(OutOfRemedies, match="before host memory runs out"):
        woven(on_cpu(), network(), padded_batches(2, 4), guard={"host_limit": "64MiB"})


def test_figures_reach_the_loggers_and_callbacks_fire_once(device, tmp_path):
    class Counts:
        steps = 0

        def on_after_optimizer_step(self, **_):
            self.steps += 1

    model, batches, logger, counts = network(), padded_batches(4, 16), CSVLogger(tmp_path), Counts()
    fabric, limit = on_cpu(loggers=logger, callbacks=counts), room_for(5, model, batches[0])

    stats = woven(fabric, model, batches, guard={}, limit=limit).guard.stats

    logger.save()
    with open(logger.experiment.metrics_file_path) as file:
        last = list(csv.DictReader(file))[-1]
    assert int(last["oomguard/ooms"]) == stats.ooms > 0
    assert int(last["oomguard/micro_batch_size"]) <= stats.micro_batch_size < 16 and counts.steps == 2


@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        (DataParallelStrategy, "DataParallel"),
        (DeepSpeedStrategy, "DeepSpeed"),
        (FSDPStrategy, "FSDP1"),
        (XLAStrategy, "XLA"),
    ],
)
def test_unsupported_strategies_are_refused_by_name(strategy, name):
    fabric = on_cpu()
    model = fabric.setup(network())
    fabric._strategy = object.__new__(strategy)  # None of them can be built without its hardware.

    with pytest.raises(ValueError, match=name):
        FabricGuard(fabric, model)


def test_what_fabric_has_not_set_up_is_refused():
    fabric, model = on_cpu(), network()

    with pytest.raises(ValueError, match="model is not set up"):
        FabricGuard(fabric, model)
    with pytest.raises(ValueError, match="optimizer is not set up"):
        FabricGuard(fabric, fabric.setup(model), runs.adamw(model.parameters()))


@both_packages
def test_the_private_parts_of_fabric_are_as_the_guard_expects(package):
    fabric, inner = package.Fabric(accelerator="cpu", precision="bf16-mixed"), nn.Linear(2, 2)
    model, optimizer = fabric.setup(inner, runs.adamw(inner.parameters()))

    assert type(model).__name__ == "_FabricModule" and model._forward_module is inner, CHANGED
    assert type(optimizer).__mro__[1].__name__ == "_FabricOptimizer", CHANGED
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        model(torch.ones(2)).sum().backward()
    with internals.allowing_plain_backward(internals.module_wrappers(model)):
        model(torch.ones(2)).sum().backward()
    assert inner.weight.grad is not None, CHANGED
