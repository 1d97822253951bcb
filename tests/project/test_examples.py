import re

import pytest

from tests.project.scripts import ROOT, needs_a_real_limit, python

pytestmark = needs_a_real_limit


def recovered(script, folder, *arguments):
    printed = python(ROOT / "examples" / script, *arguments, cwd=folder)
    assert re.search(r"oomguard: out of memory in (forward|backward) at step", printed), printed
    assert "Result: exact." in printed
    return printed


@pytest.mark.any_device
def test_the_demo_dies_unguarded_and_ends_with_the_same_weights_guarded(tmp_path):
    printed = recovered("demo.py", tmp_path, "--steps", 5, "--plot", "run.png")
    assert re.search(r"Died: .*memory", printed)
    unlimited, guarded = re.findall(r"Finished 5 steps with a loss of (\S+)\.", printed)
    assert abs(float(guarded) - float(unlimited)) < 1e-3
    difference, change = map(float, re.findall(r"Largest .*: (\S+)", printed))
    assert difference < change / 100
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_lightning(tmp_path):
    assert "8 of 8 batches split" in recovered("lightning_trainer.py", tmp_path)
    assert [path.name for path in tmp_path.rglob("*.ckpt")] == ["epoch=0-step=8.ckpt"]


@pytest.mark.slow
def test_accelerate(tmp_path):
    printed = recovered("accelerate_loop.py", tmp_path)
    assert "out of memory in evaluation" in printed
    assert float(re.search(r"accuracy (\S+)%", printed)[1]) > 90


@pytest.mark.slow
def test_hydra_with_options_from_the_command_line(tmp_path):
    options = ["callbacks.oom_guard.micro_batch_size=48", "callbacks.oom_guard.remedies=[split]"]
    printed = recovered("hydra_app/train.py", tmp_path, "samples=192", "batch_size=96", *options)
    assert "asked for 48.0 MiB" in printed  # The whole batch was never tried.
    assert list(tmp_path.rglob("last.ckpt")), "the default callbacks were dropped"
    (log,) = tmp_path.rglob("train.log")
    assert "oomguard: out of memory" in log.read_text()


@pytest.mark.slow
def test_large_images(tmp_path):
    assert "3 of 3 batches checkpointed" in recovered("large_images.py", tmp_path)


@pytest.mark.cuda
@pytest.mark.emulated  # On a GPU, cuBLAS and the kernels take other amounts of the room.
def test_long_text_needs_all_four_remedies_and_has_the_same_losses(tmp_path):
    printed = recovered("long_text.py", tmp_path, "--steps", 2)
    assert "with split, checkpointing, chunking, offload" in printed
    losses = list(map(float, re.findall(r"step \d: loss (\S+)", printed)))
    assert losses[2:] == pytest.approx(losses[:2], abs=2e-5)
