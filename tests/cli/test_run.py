"""`oomguard run` guards a script that has not been edited, and leaves all else about it as it was."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from tests.cli.commands import JOB, line_with, oomguard, python
from tests.project.scripts import ROOT, needs_a_real_limit
from tests.runs import EXACT

SHOWS_ITSELF = """
import json, sys
before = "torch" in sys.modules
import torch
main = sys.modules["__main__"]
print(json.dumps([sys.argv, sys.path, __name__, main.__file__, sys.flags.quiet, before]))
sys.exit(7)
"""


def weights(folder):
    return torch.load(folder / "weights.pt")


@pytest.mark.parametrize(
    "script", [["show.py"], pytest.param(["-m", "show"], marks=pytest.mark.slow)], ids=["file", "module"]
)
def test_the_arguments_the_module_and_the_exit_status_are_the_scripts_own(tmp_path, script):
    (tmp_path / "show.py").write_text(SHOWS_ITSELF)
    arguments = [*script, "--wait", "two words", "--", "-m", "--help"]

    plain = python("-q", *arguments, cwd=tmp_path, status=7)
    guarded = python("-q", "-m", "oomguard", "run", "--wait=3", *arguments, cwd=tmp_path, status=7)

    assert json.loads(guarded) == json.loads(plain)


def test_a_signal_reaches_the_scripts_own_handler(tmp_path):
    handles = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(5)); print(flush=True); time.sleep(60)"
    (tmp_path / "waits.py").write_text(f"import signal, sys, time; {handles}")
    command = [sys.executable, "-m", "oomguard", "run", tmp_path / "waits.py"]

    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as script:
        script.stdout.readline()
        script.send_signal(signal.SIGTERM)

    assert script.returncode == 5


def test_the_environments_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("NAME = 'theirs'")
    (tmp_path / "show.py").write_text("import sitecustomize; print(sitecustomize.NAME)")

    printed = oomguard("run", "show.py", cwd=tmp_path, PYTHONPATH=f"{ROOT}{os.pathsep}{tmp_path}")

    assert printed == "theirs\n"


@pytest.mark.slow
@needs_a_real_limit
@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_a_trainer_gets_a_guard(tmp_path, framework):
    python(JOB, framework, cwd=tmp_path)
    expected = weights(tmp_path)

    printed = oomguard("run", "--remedies", "split", JOB, framework, "--free", "64MiB", cwd=tmp_path)

    assert "out of memory in" in printed and "Result: exact." in printed and "has no guard" not in printed
    torch.testing.assert_close(weights(tmp_path), expected, **EXACT)


@pytest.mark.slow
def test_a_trainer_keeps_the_guard_that_it_has(tmp_path):
    printed = oomguard("run", "--micro_batch_size=2", JOB, "lightning", "--guard", cwd=tmp_path)

    assert "has a guard already" in printed and "has been given" not in printed


@pytest.mark.cuda
@pytest.mark.emulated  # On a GPU, cuBLAS takes other amounts of the room.
def test_a_loop_is_paged_and_told_the_faster_way(tmp_path):
    python(JOB, "loop", cwd=tmp_path)
    expected, short = weights(tmp_path), [JOB, "loop", "--free", "64MiB"]
    assert "OutOfMemoryError" in oomguard("run", "--enabled=false", *short, cwd=tmp_path, status=1)

    printed = oomguard("run", *short, cwd=tmp_path)

    assert "Paging tensors" in printed and printed.count("guard.backward(") == 1
    assert f"{line_with('The loop')} has no guard, and is protected by paging" in printed
    torch.testing.assert_close(weights(tmp_path), expected, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.emulated
def test_the_script_may_still_fork_before_it_uses_cuda(tmp_path):
    child = "os._exit(int(torch.ones(1).cuda().item()) - 1)"
    (tmp_path / "forks.py").write_text(f"import os, torch\nos.fork() or {child}\nprint(os.wait()[1])")

    assert oomguard("run", "forks.py", cwd=tmp_path) == "0\n"


@pytest.mark.slow
@needs_a_real_limit
def test_a_hydra_app(tmp_path):
    app = [ROOT / "examples/hydra_app/train.py", "callbacks=default", "samples=192", "batch_size=96"]

    printed = oomguard("run", *app, cwd=tmp_path)

    assert "has been given a guard" in printed and "Result: exact." in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        ["torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m"],
        ["accelerate.commands.launch", "--num_processes=1", "-m"],
        [],  # Lightning starts the script again for its second rank.
    ],
    ids=["torchrun", "accelerate", "lightning"],
)
def test_each_rank_gets_a_guard(tmp_path, launcher):
    ranks = 1 if "--num_processes=1" in launcher else 2
    job = [JOB, "lightning", f"--devices={ranks}", "--batch-norm"]

    printed = python("-m", *launcher, "oomguard", "run", "--micro-batch-size", 16, *job, cwd=tmp_path)

    assert printed.count(": Splitting the batch changes the result") == ranks, printed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--wait", "soon", JOB], "wait='soon' is not allowed"),
        (["python", "train.py"], "there is no file 'python'"),
        ([], "name the script"),
    ],
)
def test_a_mistake_is_named(tmp_path, arguments, words):
    assert words in oomguard("run", *arguments, cwd=tmp_path, status=2)
