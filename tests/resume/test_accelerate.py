import copy
import gc
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from torch.utils.data import DataLoader

from oomguard import AccelerateGuard, OutOfRemedies, last_checkpoint
from tests import runs
from tests.integrations.loops import fresh_accelerator
from tests.integrations.modules import loader
from tests.resume import parts
from tests.resume.loops import Loop, Script, kill
from tests.resume.parts import BATCHES, ROWS, Samples, Stream, shuffled, squeeze
from tests.runs import warnings_in

pytestmark = pytest.mark.usefixtures("device")

SET_UPS = {
    "shuffled": (shuffled, {}),
    "seedable": (shuffled, {"use_seedable_sampler": True}),
    "stateful": (shuffled, {"use_stateful_dataloader": True}),
    "dispatched stream": (lambda: DataLoader(Stream(), ROWS), {}),
    "workers": (partial(shuffled, num_workers=1), {}),
}


@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_loop_that_stops_again_and_again_ends_like_one_that_never_did(tmp_path, caplog, set_up):
    loader, configuration = SET_UPS[set_up]
    configuration, checkpoint = DataLoaderConfiguration(**configuration), None
    loop = Loop(tmp_path, loader, gradient_accumulation_steps=3, dataloader_config=configuration)
    places = [(0, 0), (0, 4), (0, 4), (0, 5), (0, BATCHES - 1), (1, 0), (1, 2)]

    for epoch, batch in places[-1:] if set_up == "workers" else places:
        error = loop.stop({(epoch, batch, "train"): partial(squeeze, 0)}, checkpoint)
        checkpoint = error.checkpoint

    loop.finish_and_compare(error)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("batch", [2, None])
def test_a_stop_in_evaluation(tmp_path, batch):
    loop = Loop(tmp_path, evaluates=True, gradient_accumulation_steps=2)

    first = loop.stop({(1, batch, "evaluate"): squeeze})

    loop.finish_and_compare(loop.stop({(1, None, "evaluate"): squeeze}, first.checkpoint))


@pytest.mark.parametrize(
    ("ending", "place"),
    [
        ("decay report average evaluate", "evaluate"),
        ("evaluate adapt decay report save evaluate2", "evaluate2"),
        ("decay report rescore save", "rescore"),
    ],
)
@pytest.mark.parametrize("batches", [None, 3, 4])  # A `break` after 4 leaves a window open.
def test_the_code_at_an_epochs_end_counts_once(tmp_path, ending, place, batches):
    script = Script(tmp_path, ending, gradient_accumulation_steps=3)
    script.batches = batches

    for epoch in (0, 1, 1, 2):
        script.stop((epoch, place))

    script.finish_and_compare()


def test_an_epochs_end_that_runs_again_can_be_saved(tmp_path):
    script = Script(tmp_path, "decay report evaluate save", limit=1)

    script.stop((0, "evaluate"))
    script.kill((1, 0))

    assert last_checkpoint(tmp_path).endswith("checkpoint_1")
    script.finish_and_compare()


def test_an_epochs_end_that_has_changed_the_weights_is_admitted(tmp_path):
    script = Script(tmp_path, "shrink evaluate")

    assert "is not exact: the code at the epoch's end" in str(script.stop((0, "evaluate")))

    script.run()
    assert not script.guard.stats.exact


def test_an_evaluation_inside_the_epoch_that_cannot_run_again_is_admitted(tmp_path):
    script = Script(tmp_path, "save")
    train = script.train
    script.train = lambda batch: (train(batch), parts.squeeze(), script.evaluate())

    with pytest.raises(OutOfRemedies, match="is not exact: an evaluation inside the epoch"):
        script.run()

    script.train = train
    script.run()
    assert not script.guard.stats.exact


STATEFUL = {"dataloader_config": DataLoaderConfiguration(use_stateful_dataloader=True)}


@pytest.fixture
def quick_workers(monkeypatch):
    """A loader that the garbage collector frees waits this long for each worker."""
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.05)
    yield
    gc.collect()


def persistent():
    return shuffled(dataset=Samples(0), num_workers=1, persistent_workers=True)


@pytest.mark.parametrize(
    "loader", [shuffled, SET_UPS["dispatched stream"][0], SET_UPS["workers"][0], persistent]
)
def test_a_stateful_loader_is_opened_as_it_is_prepared(tmp_path, quick_workers, loader):
    script = Script(tmp_path, "save", loader, **STATEFUL)
    script.seed_of_restarts = 1  # The first epoch's order may be drawn before the guard is built.

    script.stop((0, 3))
    script.kill((1, 1))
    script.stop((2, 3))

    script.finish_and_compare()


@pytest.mark.parametrize(
    ("validation", "options"),
    [
        (lambda accelerator: accelerator.prepare(persistent()), {}),
        (lambda _: persistent(), {}),
        (lambda accelerator: accelerator.prepare(shuffled()), STATEFUL),
    ],
    ids=["prepared", "not prepared", "stateful"],
)
def test_an_evaluation_loader_is_opened_for_the_first_time_once(tmp_path, quick_workers, validation, options):
    script = Script(tmp_path, "evaluate save", validation=validation, **options)

    for place in [(0, "evaluate"), (1, 2), (1, 4), (1, "evaluate")]:
        script.stop(place)
    script.kill((2, 1))

    script.finish_and_compare()


def test_persistent_workers_after_a_stop_between_epochs(tmp_path):
    loop = Loop(tmp_path, persistent, evaluates=True)

    loop.finish_and_compare(loop.stop({(0, None, "evaluate"): squeeze}))


def test_a_stop_in_the_optimizer_step(tmp_path):
    loop = Loop(tmp_path, network=parts.heavy_network, gradient_accumulation_steps=2)

    error = loop.stop({(0, 1, "train"): partial(squeeze, parts.room_for_gradients(parts.heavy_network()))})

    assert "in optimizer step" in str(error)
    loop.finish_and_compare(loop.stop({(0, 1, "train"): partial(squeeze, 6000)}, error.checkpoint))


def test_numbered_checkpoints_are_left_alone_and_nothing_is_registered(tmp_path):
    numbered = ProjectConfiguration(tmp_path / "project", automatic_checkpoint_naming=True, total_limit=1)
    loop = Loop(tmp_path / "stops", project_config=numbered)

    error = loop.stop({(0, 1, "train"): lambda: loop.accelerator.save_state(), (0, 3, "train"): squeeze})

    assert [path.name for path in (tmp_path / "project" / "checkpoints").iterdir()] == ["checkpoint_0"]
    assert error.checkpoint.startswith(str(tmp_path / "stops")) and not list(tmp_path.rglob("custom_*"))


@pytest.mark.parametrize("limit", [1, 2])
def test_kills_during_saves_leave_the_last_whole_checkpoint(tmp_path, limit):
    script, folder = Script(tmp_path, "report save", limit=limit), tmp_path / "checkpoints"

    for _ in range(2):
        script.kill((1, "save"), lambda: script.accelerator.register_save_state_pre_hook(kill))
        assert last_checkpoint(tmp_path) == str(folder / "checkpoint_0")

    script.finish_and_compare()
    assert sorted(path.name for path in folder.iterdir()) == ["checkpoint_3", "checkpoint_4"][-limit:]


def guarded(tmp_path):
    accelerator, model = fresh_accelerator(), parts.network()
    model, optimizer, loader = accelerator.prepare(model, runs.adamw(model.parameters()), shuffled())
    guard = AccelerateGuard(accelerator, model, optimizer, checkpoint_dir=tmp_path, **parts.NO_REMEDIES)
    return guard, partial(parts.loss_of, model), loader


def test_batches_from_elsewhere_are_admitted(tmp_path, caplog, device):
    (guard, loss, loader), batch = guarded(tmp_path), next(iter(shuffled()))
    with device.free(parts.LITTLE), pytest.raises(OutOfRemedies, match="does not know their place") as stop:
        guard.backward(loss, batch)

    rest = guard.resume(stop.value.checkpoint, loader)

    assert len(rest) == len(list(rest)) == BATCHES and "The epoch starts again" in warnings_in(caplog)[0]
    with pytest.raises(ValueError, match="This loader is not prepared"):
        guard.resume(stop.value.checkpoint, shuffled())


@pytest.mark.parametrize("is_saved_by_a_guard", [True, False])
def test_a_guard_that_is_off_loads_the_state(tmp_path, is_saved_by_a_guard):
    def in_order():
        return DataLoader(Samples(0), ROWS)

    loop = Loop(tmp_path, in_order, gradient_accumulation_steps=3)
    if is_saved_by_a_guard:
        path = loop.stop({(1, 4, "train"): squeeze}).checkpoint
    else:
        path = tmp_path / "plain"
        loop.run(guarded=False, at={(1, 3, "train"): lambda: loop.accelerator.save_state(path)})
    loop.guard_options, loop.seen, steps = {"enabled": False}, {}, []
    first = (1, 3) if is_saved_by_a_guard else (0, 0)

    loop.run(
        checkpoint=path,
        at={(*first, "train"): lambda: steps.append(loop.schedule.state_dict()["last_epoch"])},
    )

    assert min(loop.seen) == first and loop.seen[first][0] == first[1] * ROWS
    assert steps == [4]  # Three windows in the first epoch, and one in the second.


def test_a_folder_that_no_guard_wrote_is_refused(tmp_path):
    guard, _, loader = guarded(tmp_path)

    with pytest.raises(ValueError, match="no guard wrote it"):
        guard.resume(tmp_path, loader)


def test_a_followed_loader_can_be_pickled(tmp_path):
    *_, loader = guarded(tmp_path)
    list(loader)

    assert len(list(pickle.loads(pickle.dumps(loader)))) == BATCHES


@pytest.mark.parametrize("habit", ["breaks", "scores"])
def test_the_epoch_is_the_loops_own(tmp_path, device, habit):
    network, batches = runs.network(), runs.padded_batches(5, 2)

    def train(stop=None, path=None):
        accelerator, model = fresh_accelerator(), copy.deepcopy(network)
        model, optimizer, data = accelerator.prepare(model, runs.adamw(model.parameters()), loader(batches))
        guard = AccelerateGuard(accelerator, model, optimizer, checkpoint_dir=tmp_path)
        rest = path and guard.resume(path, data)
        for epoch in range(rest.epoch if rest else 0, 4):
            for index, batch in enumerate(rest or data, rest.batches_done if rest else 0):
                if habit == "breaks" and index == 3:
                    break
                with (
                    accelerator.accumulate(model),
                    device.free(6000) if (epoch, index) == stop else nullcontext(),
                ):
                    guard.backward(lambda part: runs.token_loss(model, part), batch)
                    guard.step()
                    optimizer.zero_grad()
            rest = None
            for batch in data if habit == "scores" else ():
                guard.run(model, batch[0])
        return model

    with pytest.raises(OutOfRemedies) as stop:
        train(stop=(2, 1))

    runs.assert_same_weights(train(path=stop.value.checkpoint), train())


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_the_code_before_backward_counts_once(tmp_path, window):
    script = Script(tmp_path, "report", gradient_accumulation_steps=window)
    train = script.train

    def train_later(batch):
        script.schedule.step()
        script.moving.update(script.model[-1].bias)
        script.model[2].running_mean.mul_(0.5)
        train(batch)

    script.train = train_later
    script.stop((0, 3))

    script.finish_and_compare()


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_schedulers_step_at_the_top_of_the_repeated_epoch_counts_once(tmp_path):
    class Early(Loop):
        def _epoch(self, *args):
            self.schedule.scheduler.step()
            super()._epoch(*args)

    loop = Early(tmp_path)

    loop.finish_and_compare(loop.stop({(1, 2, "train"): partial(squeeze, 0)}))


def test_a_graph_from_before_backward_can_be_used_after_a_resume(tmp_path):
    script = Script(tmp_path, "report")
    train = script.train

    def train_between(batch):
        weight = script.model[-1].weight
        square = (weight * weight).sum()
        script.guard and script.guard.backward(lambda _: None, batch)
        torch.autograd.grad(square, weight)
        train(batch)

    script.train = train_between
    with pytest.raises(OutOfRemedies):
        script.run({(0, 3): lambda: setattr(script, "train", lambda batch: (squeeze(), train(batch)))})
    script.train = train_between

    script.finish_and_compare()
