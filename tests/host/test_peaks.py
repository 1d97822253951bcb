import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomguard.diagnostics.host_watch import Action, Peaks
from tests import effort

LIMIT = 100_000


def actions(percents, checkpoint=0):
    """The use, in percent of the limit, at each action's first showing, up to the stop."""
    peaks, first = Peaks(LIMIT, checkpoint * LIMIT // 100), {}
    for step, percent in enumerate(percents):
        used = round(percent * LIMIT / 100)
        if peaks.add(step, used) and (action := peaks.action(used)):
            first.setdefault(action, percent)
            if action is Action.STOP:
                break
    return first


def noisy(level, spread):
    draws = random.Random(0)
    return [level + draws.uniform(-spread, spread) for _ in range(5000)]


@pytest.mark.parametrize(
    "percents",
    [
        pytest.param([99] * 100, id="steady"),
        pytest.param(noisy(90, 3), id="noisy"),
        pytest.param([40, 70] + [98] * 100, id="two jumps"),
        pytest.param([93 - 60 / 2**step for step in range(100)], id="quick warm-up"),
        pytest.param([75 - 50 * 0.98**step for step in range(1000)], id="slow warm-up"),
        pytest.param([30 + step % 45 for step in range(1000)], id="emptied every epoch"),
        pytest.param([50, 51, 52, 53] + [96] * 100, id="the first validation"),
    ],
)
def test_left_alone(percents):
    assert actions(percents, checkpoint=1) == {}


def test_a_buffer_that_fills_near_the_limit_is_not_stopped():
    assert list(actions([min(30 + step, 93) for step in range(200)])) == [Action.WARN]


@settings(derandomize=True, deadline=None, max_examples=effort.examples(60))
@given(
    start=st.integers(5, 60),
    rate=st.floats(0.02, 4),
    noise=st.floats(0, 1),
    steady_steps=st.integers(0, 500),
    checkpoint=st.integers(0, 10),
)
def test_a_leak_is_stopped_late_but_with_room_for_a_checkpoint(start, rate, noise, steady_steps, checkpoint):
    draws = random.Random(0)
    percents = (start + max(step - steady_steps, 0) * rate + draws.random() * noise for step in range(10**4))
    stopped_at = actions(percents, checkpoint)[Action.STOP]
    assert 95 - checkpoint - 3 * (rate + noise) < stopped_at < 100 - checkpoint


def test_a_leak_in_bursts_is_stopped_before_the_burst_that_would_kill():
    assert actions(20 + 12 * (step // 100) for step in range(1000))[Action.STOP] in (80, 92)


def test_growth_that_was_given_back_is_forgotten():
    peaks = Peaks(LIMIT, 0)
    for step, used in enumerate(range(80_000, 97_000, 1000)):
        peaks.add(step, used)
    assert peaks.action(96_000) is Action.STOP
    peaks.restart_from(82_000)
    assert peaks.action(82_000) is Action.NONE


def test_the_rate_leaves_out_the_warm_up():
    peaks = Peaks(LIMIT, 0)
    for step, used in enumerate([10_000, 60_000, 61_000, 62_000, 63_000]):
        peaks.add(step, used)
    assert peaks.rate == 1000
