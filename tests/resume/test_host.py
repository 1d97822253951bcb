"""A process that really grows towards a limit."""

import pickle
from functools import partial

import lightning.pytorch as L
import psutil
import pytest
import torch
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI

from oomguard import Guard, HostMemoryGuard, OOMGuard, OutOfRemedies
from tests import runs
from tests.host.parts import MIB
from tests.integrations.modules import QUIET, trainer_with
from tests.resume import parts
from tests.resume.loops import Loop
from tests.resume.parts import Fit, Leak, Learner, limit_with_room, shuffled

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")

GUARDS = {
    "alone": lambda limit, directory: [HostMemoryGuard(limit, directory)],
    "second": lambda limit, directory: [OOMGuard(), HostMemoryGuard(f"{limit // MIB}MiB", directory)],
    "first": lambda limit, directory: [HostMemoryGuard(limit), OOMGuard(checkpoint_dir=directory)],
    "option": lambda limit, directory: [OOMGuard(host_limit=limit, checkpoint_dir=directory)],
}


@pytest.mark.parametrize("guards", GUARDS)
@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_growing_fit_stops_below_the_limit_and_resumes(tmp_path, guards):
    fit, leak, limit = Fit(tmp_path, accumulate_grad_batches=4), Leak(), limit_with_room(14)
    guard, *others = GUARDS[guards](limit, tmp_path)

    error = fit.stop(*others, leak, guard=guard)

    assert "before host memory runs out" in str(error) and error.diagnosis.cause == "leak"
    assert leak.peak < limit and len(leak.kept) > 4 and len(list(tmp_path.iterdir())) == 1
    leak.kept.clear()
    fit.finish_and_compare(error, HostMemoryGuard())


def test_growth_in_validation(tmp_path):
    validation = partial(torch.utils.data.DataLoader, parts.Samples())
    fit, leak = Fit(tmp_path, validation=validation, max_epochs=2), Leak("on_validation_batch_end")

    error = fit.stop(leak, guard=HostMemoryGuard(limit_with_room(12), tmp_path))

    assert len(fit.seen) == parts.SAMPLES and not fit.validations
    leak.kept.clear()
    fit.finish_and_compare(error, HostMemoryGuard())


def test_growth_in_a_validation_of_its_own(tmp_path):
    leak = Leak("on_validation_batch_end")
    trainer = trainer_with(HostMemoryGuard(limit_with_room(12), tmp_path), leak)

    with pytest.raises(OutOfRemedies, match="before host memory runs out") as stop:
        trainer.validate(Learner(), torch.utils.data.DataLoader(parts.Samples()))

    leak.kept.clear()
    assert stop.value.checkpoint is None and "checkpoint" not in str(stop.value)


def test_a_steady_fit_is_left_alone_and_leaves_nothing_behind(tmp_path):
    fit, guard = Fit(tmp_path), HostMemoryGuard(checkpoint_dir=tmp_path)

    guarded, loop = fit.run(guard), fit.trainer.fit_loop

    runs.assert_same_weights(guarded, fit.run())
    assert "setup_data" not in vars(loop) and "run" not in vars(loop.epoch_loop.val_loop)
    assert not list(tmp_path.iterdir()) and pickle.loads(pickle.dumps(guard))._options == guard._options


def test_an_accelerate_loop(tmp_path):
    loop, leak = Loop(tmp_path, gradient_accumulation_steps=4), Leak()
    loop.guard_options = {"host_limit": limit_with_room(14)}

    error = loop.stop({(epoch, batch, "train"): leak.keep for epoch in range(3) for batch in range(7)})

    assert error.diagnosis.cause == "leak"
    leak.kept.clear()
    loop.guard_options = {}
    loop.finish_and_compare(error)


@pytest.mark.parametrize("method", ["backward", "run"])
def test_a_plain_loop(tmp_path, method):
    model, batch, leak, limit = parts.network(), next(iter(shuffled())), Leak(), limit_with_room(12)
    guard = Guard(model, runs.adamw(model.parameters()), host_limit=limit, checkpoint_dir=tmp_path)

    with pytest.raises(OutOfRemedies, match="before host memory runs out") as stop:
        for _ in range(20):
            getattr(guard, method)(partial(parts.loss_of, model), batch)
            guard.step()
            leak.keep()

    leak.kept.clear()
    torch.testing.assert_close(
        torch.load(stop.value.checkpoint, weights_only=True)["model"], model.state_dict()
    )
    assert leak.peak < limit


def test_from_hydra_and_the_command_line(tmp_path, monkeypatch):
    class Module(L.LightningModule):
        pass

    monkeypatch.setattr("sys.argv", ["train.py"])
    arguments = ["--trainer.callbacks=oomguard.HostMemoryGuard", "--trainer.callbacks.limit=12GiB"]
    arguments.append(f"--trainer.callbacks.checkpoint_dir={tmp_path}")
    cli = LightningCLI(Module, args=arguments, run=False, trainer_defaults=QUIET, save_config_callback=None)

    configured = instantiate(
        {"_target_": "oomguard.HostMemoryGuard", "limit": "12GiB", "checkpoint_dir": str(tmp_path)}
    )

    assert cli.trainer.callbacks[0]._options == configured._options
    assert configured._options.host_limit == 12 * 2**30


@pytest.mark.parametrize("limit", [0, "12G", -1, True])
def test_a_bad_limit_is_refused_by_name(limit):
    with pytest.raises(ValueError, match=r"^limit="):
        HostMemoryGuard(limit)
