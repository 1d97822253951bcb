"""The examples for torchrun and Ray Train, as a user starts them. All stays on loopback."""

import json
import re
import runpy
import sys
from collections import Counter

import pytest
import torch

from tests import runs
from tests.distributed.workers import launched
from tests.project.scripts import ROOT, python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(sys.platform != "linux", reason="the examples' memory limits need Linux"),
]

EXAMPLES = ROOT / "examples"


def ray(script, *arguments, home):
    # Without a cluster file, Ray asks the clouds' metadata servers where it is, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return python(EXAMPLES / script, *arguments, cwd=home, HOME=str(home), GLOO_SOCKET_IFNAME="lo")


def train_undisturbed(script, folder, **options):
    """The example's training with no guard, no leak and no launcher."""
    with launched():
        runpy.run_path(str(EXAMPLES / script))["train"](folder, **options)


def assert_restarted_and_same(printed, job, undisturbed, samples, epochs):
    stops = set(re.findall(r"The last consistent state is saved in (\S+\.ckpt)", printed))
    assert len(stops) >= 2 and stops == set(map(str, (job / "checkpoints").iterdir())), printed
    assert "before host memory runs out" in printed and "not exact" not in printed
    seen, expected = ([file.read_text() for file in sorted(one.glob("seen-*"))] for one in (job, undisturbed))
    assert seen == expected and len(seen) == 2
    assert Counter(map(int, "".join(seen).split())) == dict.fromkeys(range(samples), epochs)
    weights = (torch.load(one / "weights.pt") for one in (job, undisturbed))
    torch.testing.assert_close(*weights, **runs.EXACT)


def test_torchrun_restarts_a_leaking_job_until_it_has_finished(tmp_path, on_ranks):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--max-restarts", 5]
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    script, job = "torchrun_restarts.py", tmp_path / "job"

    printed = python(*launcher, *loopback, EXAMPLES / script, job, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")

    on_ranks(train_undisturbed, script, tmp_path)
    assert_restarted_and_same(printed, job, tmp_path, samples=104, epochs=2)
    assert "Connection refused" not in printed, "A worker found the address of one before it."


def test_ray_train_restarts_a_leaking_job_on_streams_until_it_has_finished(tmp_path, on_ranks):
    script, job = "ray_restarts.py", tmp_path / "job"

    printed = ray(script, job, home=tmp_path)

    for source in job.glob("*.jsonl"):
        (tmp_path / source.name).write_bytes(source.read_bytes())
    on_ranks(train_undisturbed, script, tmp_path, strategy="ddp", devices=2)
    assert_restarted_and_same(printed, job, tmp_path, samples=208, epochs=1)


def test_a_ray_train_worker_recovers_from_an_oom_on_ray_data(tmp_path):
    printed = ray("ray_train.py", home=tmp_path)

    first, second = map(json.loads, re.findall(r"^worker \d: (.*)", printed, re.MULTILINE))
    assert first["ooms"] == 0 < second["ooms"] and second["exact"]
    assert first["steps"] == second["steps"] == 5 and first["weights"] == second["weights"]
