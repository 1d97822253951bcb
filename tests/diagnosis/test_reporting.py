import subprocess
import sys

import pytest
import torch

from oomguard import Guard
from oomguard.diagnostics.failure import Failure
from oomguard.diagnostics.journal import MAX_EVENTS, MAX_POINTS, Journal
from oomguard.engine.recorder import Pace
from tests.runs import network, padded_batches, room_for, token_loss, train

# As users have it in their checkpoints. It must load in every later release.
FORMAT_1 = {
    "version": 1,
    "stats": {
        "ooms": 2,
        "micro_batch_size": 4,
        "remedies": ["split"],
        "skipped_batches": 1,
        "inexact": ["a reason"],
    },
    "remedies": {
        "training": {"bf16": False, "fits": [[4, 280, 0]], "fails": [[5, 280, 0]]},
        "evaluation": {"bf16": False, "fits": [], "fails": []},
    },
}


def test_format_1_loads_whole():
    model = network()
    guard = Guard(model)

    guard.load_state_dict(FORMAT_1)

    counts = {name: value for name, value in FORMAT_1["stats"].items() if name != "inexact"}
    stats = counts | {"caveats": [{"level": "inexact", "text": "a reason", "code": "uncoded"}]}
    assert guard.state_dict() == FORMAT_1 | {"version": 2, "stats": stats}
    assert (guard.stats.verdict, guard.stats.caveats) == ("inexact", ("a reason",))
    guard.backward(lambda part: token_loss(model, part), padded_batches(1, 16)[0])
    assert guard.stats.micro_batch_size == 4


@pytest.mark.parametrize(
    ("state", "advice"), [(FORMAT_1 | {"version": 3}, "Upgrade"), ({"lr": 1}, "not the state")]
)
def test_a_state_that_cannot_be_read_is_refused_and_changes_nothing(state, advice):
    guard = Guard(network())
    before = guard.state_dict()

    with pytest.raises(ValueError, match=advice):
        guard.load_state_dict(state)

    assert guard.state_dict() == before


def test_the_report_and_the_plot(device, tmp_path):
    model, batches = network(), padded_batches(4, 16)

    guard = train(model, batches, guard={}, limit=room_for(5, model, batches[0])).guard
    guard.plot(tmp_path / "run.svg")

    assert f"{guard.stats.ooms} OOMs caught" in guard.report() and "4 of 4 batches split" in guard.report()
    assert "Result: exact." in guard.report() and "micro_batch_size=4" in guard.report()
    assert all(label in (tmp_path / "run.svg").read_text() for label in ("out of memory", "splitting on"))


def test_the_history_stays_bounded_over_a_million_steps():
    journal, error = Journal(), MemoryError()

    for step in range(1_000_000):
        journal.batch_done(step, True, (8,), {}, torch.device("cpu"))
        if step % 100 == 0:
            journal.oom(Failure(error, step, "forward", True, "", ""))

    assert len(journal.history.points) < MAX_POINTS and len(journal.history.events) == MAX_EVENTS
    assert journal.history.points[0][0] == 0 and journal.history.points[-1][0] > 990_000


def test_a_healthy_batch_is_recorded_in_three_python_calls():
    journal, calls = Journal(), []
    pace, cpu = Pace(journal), torch.device("cpu")

    sys.setprofile(lambda frame, event, _: calls.append(None) if event == "call" else None)
    try:
        for step in range(10_000):
            journal.batch_done(step, True, (8,), {}, cpu)
            pace.batch_done(8, (), 0.0, True, str)
    finally:
        sys.setprofile(None)

    assert len(calls) < 3 * 10_000


def test_a_line_is_shown_once_with_or_without_logging_set_up():
    script = (
        "import logging, runpy, sys; logger = runpy.run_path(sys.argv[1])['logger'];"
        "logger.info('bare'); logging.basicConfig(format='%(message)s'); logger.warning('set up')"
    )

    run = subprocess.run(
        [sys.executable, "-c", script, sys.modules["oomguard.log"].__file__], capture_output=True
    )

    assert run.stderr.split() == [b"bare", b"set", b"up"]
