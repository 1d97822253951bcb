"""Every scenario of the table, on each of its frameworks. Choose some with `-k "Dice and lightning"`."""

import pytest

from tests.scenarios import table
from tests.scenarios.harness import assert_right

pytestmark = [
    pytest.mark.any_device(default_device=False),
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step..` before"),
    pytest.mark.filterwarnings("ignore:predict returned None"),
    pytest.mark.filterwarnings("ignore:No (positive|negative) samples in targets"),
]


def marks(scenario, framework):
    """A scenario with the default frameworks runs on Lightning only in a full run."""
    return [pytest.mark.slow] * (
        scenario.frameworks == table.Scenario.frameworks and framework == "lightning"
    )


CASES = [
    pytest.param(scenario, framework, id=f"{name}-{framework}", marks=marks(scenario, framework))
    for name, scenario in vars(table).items()
    if isinstance(scenario, type) and table.Scenario in scenario.__mro__[1:]
    for framework in scenario.frameworks
]


@pytest.mark.parametrize(("scenario", "framework"), CASES)
def test_scenario(device, tmp_path, monkeypatch, scenario, framework):
    monkeypatch.chdir(tmp_path)  # A stop may leave a checkpoint.
    assert_right(scenario, framework, tmp_path)
