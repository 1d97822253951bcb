import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_train.py"


@pytest.mark.timeout(300)
@pytest.mark.skipif(sys.platform != "linux", reason="the example's memory limit needs Linux")
def test_the_ray_train_example(tmp_path):
    # Without a cluster file, Ray asks the clouds' metadata servers where it is, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = os.environ | {"HOME": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}

    run = subprocess.run(
        [sys.executable, EXAMPLE], cwd=tmp_path, env=environment, capture_output=True, text=True
    )

    assert run.returncode == 0, run.stdout + run.stderr
    first, second = map(json.loads, re.findall(r"^worker \d: (.*)", run.stdout, re.MULTILINE))
    assert first["ooms"] == 0 < second["ooms"] and second["exact"]
    assert first["steps"] == second["steps"] == 5 and first["weights"] == second["weights"]
