"""A job that is stopped, terminated and killed at many points ends like one that never was."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import runs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

WAYS = ("stop", "SIGTERM", "SIGKILL")
MOST_STARTS = 80


@pytest.fixture(scope="module")
def launch():
    command, pipe = [sys.executable, "-m", "tests.resume.job"], subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, cwd=Path(__file__).parents[2]
    ) as server:

        def launch(framework, folder, *ending):
            """Returns what this start has logged."""
            log = Path(f"{folder}.log")
            log.write_text("")
            print(json.dumps([framework, str(folder), *ending]), file=server.stdin, flush=True)
            assert int(server.stdout.readline()) in (0, -9, -15)
            return list(map(json.loads, log.read_text().splitlines()))

        yield launch


def of_kind(kind, log):
    return [(key, value) for one, key, value in log if one == kind]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_one_script_survives_every_kind_of_end(launch, tmp_path, framework, seed):
    expected, draws = launch(framework, tmp_path / "whole"), random.Random(seed)
    epochs, kept = {}, 0

    for start in range(MOST_STARTS):
        log = launch(framework, tmp_path / "job", WAYS[start % len(WAYS)], draws.randint(1, 7))
        steps = [step for step, _ in of_kind("batch", log)]
        assert min(steps, default=kept) >= kept, "It has repeated work from before its newest checkpoint."
        assert not of_kind("stopped", log) or of_kind("stopped", log)[0][0] or not kept + len(steps)
        kept = max(
            [kept, *(step for step, _ in of_kind("saved", log)), *steps * bool(of_kind("stopped", log))]
        )
        epochs |= dict(of_kind("epoch", log))
        if of_kind("end", log):
            break

    assert start > 2 * len(WAYS)
    torch.testing.assert_close(of_kind("end", log)[0][1], of_kind("end", expected)[0][1], **runs.EXACT)
    torch.testing.assert_close(epochs, dict(of_kind("epoch", expected)), rtol=1e-6, atol=0)
