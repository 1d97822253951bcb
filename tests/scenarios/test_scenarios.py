"""Every scenario of the table, on each of its frameworks. Choose some with `-k "Dice and lightning"`."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import oomguard
from tests.scenarios import table
from tests.scenarios.harness import assert_right

pytestmark = [
    pytest.mark.any_device(default_device=False),
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step..` before"),
    pytest.mark.filterwarnings("ignore:predict returned None"),
    pytest.mark.filterwarnings("ignore:No (positive|negative) samples in targets"),
]

CASES = [
    pytest.param(scenario, framework, id=f"{name}-{framework}")
    for name, scenario in vars(table).items()
    if isinstance(scenario, type) and table.Scenario in scenario.__mro__[1:]
    for framework in scenario.frameworks
]


@pytest.mark.parametrize(("scenario", "framework"), CASES)
def test_scenario(device, tmp_path, monkeypatch, scenario, framework):
    monkeypatch.chdir(tmp_path)  # A stop may leave a checkpoint.
    assert_right(scenario, framework, tmp_path)


@pytest.mark.cpu_only("The device plays no part.")
def test_threads_leave_compiling_on():
    """The table's loops have one thread."""
    model, graphs = torch.nn.Linear(4, 1), []
    guard = oomguard.Guard(model, micro_batch_size=4)

    def slow_mean(batch):
        time.sleep(0.002)
        return model(batch).mean()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    batches = torch.randn(40, 8, 4)
    with torch.compiler.set_stance("default"):  # On leaving, it mends the stance for later tests.
        with ThreadPoolExecutor(2) as pool:
            means = list(pool.map(lambda batch: guard.run(slow_mean, batch), batches))
        torch.compile(lambda x: x + 1, backend=backend)(batches)

    torch.testing.assert_close(torch.stack(means), model(batches).mean((1, 2)))
    assert graphs
