"""One script serves a job's first start and every restart, through `last_checkpoint`."""

import errno
import json
import os
import shutil
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from unittest import mock

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from transformers import TrainerCallback

from oomguard import AccelerateGuard, Guard, OutOfRemedies, guard_trainer, last_checkpoint
from oomguard.resume.files import Directory
from tests import runs, stored
from tests.integrations.loops import fresh_accelerator
from tests.integrations.trainers import causal, samples, trainer_for
from tests.resume.parts import Fit, squeezing
from tests.stored.set_ups import FRAMEWORKS, Run

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


class Start(Run):
    """One start of a job. It stops after `batches`, if that is given."""

    def __init__(self, folder, directory=None, batches=None, checkpoint=None):
        directory = str(directory or folder)
        room = {} if batches is None else {batches: 0}
        super().__init__(
            folder, {"checkpoint_dir": directory}, room, checkpoint or last_checkpoint(directory)
        )

    def stop(self, framework):
        with pytest.raises(OutOfRemedies) as stop:
            getattr(self, framework)()
        return stop.value


def stop_after(batches, framework, folder, directory=None, **options):
    """Stop once this start has trained on so many more batches."""
    start = Start(folder, directory, batches, **options)
    if framework == "plain" and start.checkpoint is not None:  # That loop counts from the run's start.
        with fsspec.open(start.checkpoint) as file:
            start.room = {torch.load(file)["batches_done"] + batches: 0}
    return start.stop(framework)


def first_stop(batches, framework, folder):
    """The stop of a job that starts from the beginning, whatever the folder holds."""
    with pytest.raises(OutOfRemedies) as stop:
        getattr(Run(folder, {}, {batches: 0}), framework)()
    return stop.value.checkpoint


@pytest.fixture
def url(tmp_path):
    yield f"memory://{tmp_path.name}/run"
    fsspec.filesystem("memory").rm(tmp_path.name, recursive=True)


@each_framework
@pytest.mark.parametrize("place", ["folder", "url"])
def test_restarts_finish_the_run(tmp_path, request, caplog, framework, place):
    directory = request.getfixturevalue("url") if place == "url" else tmp_path / "not" / "yet"

    errors = [stop_after(batches, framework, tmp_path, directory) for batches in (3, 4, 0, 0)]
    last = Start(tmp_path, directory)
    finished = getattr(last, framework)()

    runs.assert_same_weights(finished, getattr(Run(tmp_path), framework)())
    first, second, *stuck = (error.checkpoint for error in errors)
    assert first.startswith(str(directory)) and first != second and stuck == [second] * 2
    assert last.checkpoint == second and last.guard.stats.ooms and last.guard.stats.exact
    assert ["no further" in str(error) for error in errors] == [False, False, True, True]
    files, root = fsspec.core.url_to_fs(str(directory))
    assert len(files.ls(root)) == 2
    assert not [line for line in runs.warnings_in(caplog) if "checkpoint " in line]


@each_framework
def test_jobs_that_share_a_directory_keep_their_own_and_are_named(tmp_path, framework):
    first, second = (first_stop(3, framework, tmp_path) for _ in range(2))

    with pytest.raises(ValueError, match="of 2 runs") as refusal:
        last_checkpoint(tmp_path)

    assert first != second and f"{first}\n" in str(refusal.value) and f"{second}\n" in str(refusal.value)


def test_jobs_that_go_on_from_the_same_checkpoint_are_different_runs(tmp_path):
    shared = first_stop(2, "lightning", tmp_path)
    first, second = (stop_after(n, "lightning", tmp_path, checkpoint=shared).checkpoint for n in (2, 3))
    later = stop_after(4, "lightning", tmp_path, checkpoint=first).checkpoint

    with pytest.raises(ValueError, match="of 2 runs") as refusal:
        last_checkpoint(tmp_path)

    assert str(refusal.value).splitlines()[1:3] == [f"  {later}", f"  {second}"]


def stop_at_once(directory, mark=0, barrier=None):
    def step(batch):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    model = torch.nn.Linear(2, 2)
    model.bias.data.fill_(mark)
    if barrier is not None:  # It is called while the checkpoint is being written.
        model.register_state_dict_pre_hook(lambda *_: barrier.wait(60))
    with pytest.raises(OutOfRemedies) as stop:
        Guard(model, checkpoint_dir=directory, wait=0).backward(step, torch.zeros(1, 2))
    return stop.value


def test_jobs_that_write_at_the_same_moment_keep_their_own(tmp_path):
    barrier = Barrier(4)

    with ThreadPoolExecutor(4) as jobs:
        errors = list(jobs.map(lambda mark: stop_at_once(tmp_path, mark, barrier), range(4)))

    assert [torch.load(error.checkpoint)["model"]["bias"][0] for error in errors] == [0, 1, 2, 3]
    assert len(os.listdir(tmp_path)) == 4


def test_the_newest_is_known_in_a_copy_and_after_the_older_are_deleted(tmp_path):
    paths = [Path(stop_after(3, "plain", tmp_path / "here").checkpoint) for _ in range(3)]
    paths[1].unlink()
    (tmp_path / "copy").mkdir()
    for age, path in enumerate(paths[::2]):
        os.utime(shutil.copy(path, tmp_path / "copy"), (1000 - age, 1000 - age))

    assert last_checkpoint(tmp_path / "copy") == str(tmp_path / "copy" / paths[2].name)


@each_framework
def test_a_run_of_the_first_release_goes_on_as_the_same_run(tmp_path, framework):
    with tarfile.open(Path(stored.__file__).parent / "d486b32" / "checkpoints.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    start = Start(tmp_path / framework, batches=11 if framework == "plain" else 2)

    assert start.stop(framework).checkpoint == last_checkpoint(tmp_path / framework) != start.checkpoint


@each_framework
def test_a_checkpoint_that_is_cut_short_is_passed_over(tmp_path, caplog, framework):
    whole, cut = (Path(stop_after(3, framework, tmp_path).checkpoint) for _ in range(2))
    file = cut / "oomguard.pt" if cut.is_dir() else cut
    os.truncate(file, file.stat().st_size // 2)
    (tmp_path / ".oomguard-0.partial").mkdir()

    assert last_checkpoint(tmp_path) == str(whole)
    assert f"passing over {cut}" in caplog.text


def test_the_newest_may_be_an_ordinary_checkpoint(tmp_path, device, caplog):
    def saving():
        weights = ModelCheckpoint(tmp_path, "weights", save_weights_only=True)
        return [ModelCheckpoint(tmp_path, every_n_train_steps=2), weights]

    fit = Fit(None, enable_checkpointing=True, callbacks=saving, max_epochs=1)
    stopped = fit.stop(squeezing(0, 3)).checkpoint
    assert last_checkpoint(tmp_path) == stopped
    caplog.clear()

    fit.run(fit.guard(), checkpoint=stopped)

    assert last_checkpoint(tmp_path) == str(tmp_path / "epoch=0-step=6.ckpt") and not runs.warnings_in(caplog)


@pytest.mark.parametrize("guarded", [False, True])
def test_the_frameworks_folders_are_searched(tmp_path, guarded):
    logger = CSVLogger(tmp_path / "root")
    fit = Fit(tmp_path / "stops", enable_checkpointing=True, logger=logger, max_epochs=1)

    fit.run(*[fit.guard()] * guarded)

    path = fit.trainer.checkpoint_callback.best_model_path
    assert last_checkpoint(tmp_path / "root") == path and "version_0" in path
    assert last_checkpoint(tmp_path / "stops") == (path if guarded else None)


def test_a_store_that_refuses_a_request_is_not_taken_for_empty(tmp_path, url, monkeypatch):
    stop_after(3, "transformers", tmp_path, url)
    kind = type(fsspec.filesystem("memory"))
    info = kind.info

    def throttled(self, path, **options):
        if path.endswith(".pt"):
            raise OSError(errno.EBUSY, "Slow down")
        return info(self, path, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Slow down"):
        patch.setattr(kind, "info", throttled)
        last_checkpoint(url)


@each_framework
@pytest.mark.parametrize("can_copy", [True, False])
def test_a_disk_that_cannot_rename_keeps_the_checkpoint(tmp_path, monkeypatch, framework, can_copy):
    refuse = mock.Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refuse)
        patch.setattr(Directory, "upload", Directory.upload if can_copy else refuse)
        error = stop_after(3, framework, tmp_path)
    monkeypatch.setattr("oomguard.resume.files._ABANDONED_SECONDS", -1)
    assert len(os.listdir(tmp_path)) == 1 and (last_checkpoint(tmp_path) == error.checkpoint) == can_copy
    stop_at_once(tmp_path)  # It clears away what killed processes have left.

    finished = getattr(Start(tmp_path, checkpoint=error.checkpoint), framework)()

    runs.assert_same_weights(finished, getattr(Run(tmp_path), framework)())


class Marking(TrainerCallback):
    """It calls step 2 the best, and takes all memory away at one step."""

    def __init__(self, model, stop_at):
        self.model, self.stop_at = model, stop_at

    def on_step_end(self, args, state, control, **_):
        state.best_global_step = min(state.global_step, 2)
        if state.global_step == self.stop_at:
            self.model.register_forward_pre_hook(lambda *_: torch.empty(2**60))


@pytest.mark.parametrize(("folder", "name"), [("", "checkpoint-2"), ("last", "last/checkpoint-2")])
def test_the_trainers_own_checkpoints_follow_the_guards(tmp_path, folder, name):
    def train(stop_at):
        model = causal()
        saving = {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 2}
        trainer = trainer_for(model, samples(model, 8), tmp_path, **saving)
        trainer.add_callback(Marking(trainer.model, stop_at))
        guard_trainer(trainer, checkpoint_dir=tmp_path / folder, remedies=[], wait=0)
        trainer.train(resume_from_checkpoint=last_checkpoint(tmp_path / folder))

    with pytest.raises(OutOfRemedies):
        train(stop_at=2)
    state = json.loads((tmp_path / name / "trainer_state.json").read_text())
    assert last_checkpoint(tmp_path / folder) == str(tmp_path / name)
    train(stop_at=None)
    train(stop_at=None)  # A restart after the end makes no further step.

    assert last_checkpoint(tmp_path / folder) == str(tmp_path / "checkpoint-4")
    assert state["best_model_checkpoint"] == str(tmp_path / "checkpoint-2")


def test_accelerate_resumes_from_nothing_at_the_first_epoch(tmp_path):
    accelerator = fresh_accelerator()
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), torch.utils.data.DataLoader(range(3)))

    rest = AccelerateGuard(accelerator, model).resume(last_checkpoint(tmp_path), loader)

    assert (rest.epoch, rest.batches_done, len(rest), [int(one) for one in rest]) == (0, 0, 3, [0, 1, 2])


def test_a_url_without_its_back_end_warns_at_once_and_leaves_the_checkpoint_here(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    error = stop_at_once("nowhere://bucket/run")

    assert "needs a back end that fsspec cannot load" in runs.warnings_in(caplog)[0]
    assert [str(path) for path in tmp_path.iterdir()] == [error.checkpoint] and torch.load(error.checkpoint)
    assert "It could not go to nowhere://bucket/run" in str(error)


def test_what_is_no_directory_is_refused(tmp_path):
    with pytest.raises(NotADirectoryError, match="is a file"):
        last_checkpoint(stop_at_once(tmp_path).checkpoint)
    with pytest.raises(ValueError, match="Give the guard's `checkpoint_dir`"):
        last_checkpoint(None)
