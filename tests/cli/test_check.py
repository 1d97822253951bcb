"""`oomguard check` says what an OOM would lead to, and trains nothing."""

import re

import pytest

from tests.cli.commands import JOB, line_with, oomguard, python

PROTECTED = "oomguard: this job is protected, if you start it with `oomguard run`."


def table(printed, title):
    """Each row's result, by its name."""
    rows = printed.partition(f"{title}: a batch of")[2].partition("\n\n")[0].splitlines()[2:]
    return dict(re.split(r"\s{2,}", row.strip())[:2] for row in rows)


def files_in(folder):
    return [path.name for path in folder.rglob("*") if path.is_file()]


@pytest.mark.slow
@pytest.mark.any_device(default_device=False)
@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_a_trainer_rehearses_both_batches_and_saves_nothing(tmp_path, framework):
    printed = oomguard("check", JOB, framework, cwd=tmp_path)

    training, evaluation = table(printed, "Training"), table(printed, "Evaluation")
    assert {training[row] for row in ("as it is", "after an OOM", "split", "checkpointing")} == {"exact"}
    assert evaluation["after an OOM"] == evaluation["split"] == "exact"
    assert printed.endswith(f"{PROTECTED}\n") and not files_in(tmp_path)


@pytest.mark.slow
def test_the_line_that_would_stop_a_job_is_named(tmp_path):
    job = [JOB, "lightning", "--batch-norm"]

    printed = oomguard("check", "--remedies=split", *job, cwd=tmp_path, status=1)

    rows = table(printed, "Training")
    assert (rows["split"], rows["after an OOM"]) == ("not exact", "stops")
    assert line_with("The culprit") in printed and "NOT protected: an OOM in training" in printed


def test_a_loop_with_a_guard_of_its_own_says_that_evaluation_was_not_checked(tmp_path):
    printed = oomguard("check", JOB, "loop", "--guard", "--batch-norm", cwd=tmp_path)

    assert table(printed, "Training")["after an OOM"] == "exact" and "Not checked: evaluation" in printed
    assert printed.endswith("this job is protected.\n") and not files_in(tmp_path)


@pytest.mark.slow
def test_a_loop_that_has_neither_a_guard_nor_paging_is_not_protected(tmp_path):
    printed = oomguard("check", "--remedies=split", JOB, "loop", cwd=tmp_path, status=1)

    assert f"{line_with('The loop')}: this loop has no guard" in printed and "guard.backward(" in printed
    assert "Not checked: a retry" in printed and not files_in(tmp_path)


@pytest.mark.slow
def test_a_loop_that_never_calls_backward_is_held_too(tmp_path):
    assert "has no guard" in oomguard("check", JOB, "functional", cwd=tmp_path, status=1)
    assert not files_in(tmp_path)


@pytest.mark.cuda
@pytest.mark.emulated
def test_paging_is_rehearsed_and_protects_a_loop(tmp_path):
    assert PROTECTED in oomguard("check", JOB, "loop", cwd=tmp_path)

    printed = oomguard("check", JOB, "loop", "--guard", cwd=tmp_path)

    rows = table(printed, "Training")
    assert rows["offload"] == rows["paging"] == "exact", printed


@pytest.mark.slow
def test_two_ranks_give_one_table(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m"]

    printed = python(*torchrun, "oomguard", "check", JOB, "lightning", "--devices=2", cwd=tmp_path)

    assert printed.count(PROTECTED) == 1 and table(printed, "Training")["split"] == "exact"
    assert not files_in(tmp_path)


def test_a_script_that_fails_first_is_not_called_protected(tmp_path):
    (tmp_path / "fails.py").write_text("raise SystemExit(3)")

    assert "ended with status 3" in oomguard("check", "fails.py", cwd=tmp_path, status=1)
