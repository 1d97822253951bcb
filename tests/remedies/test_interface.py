"""A remedy is one module and one name. This adds one, as CONTRIBUTING.md describes."""

import sys
from contextlib import contextmanager
from functools import partial
from types import ModuleType

import pytest
import torch

from oomguard import Guard, OutOfRemedies, options
from oomguard.caveats import Caveat
from oomguard.host_copies import host_copy
from oomguard.remedies import base, remedy_class
from tests.remedies.models import residual_net
from tests.remedies.simulation import Run
from tests.runs import CallLogger, network, padded_batches, room_for, token_loss, train, warnings_in


class Spill(base.Remedy):
    """At level n, keeps n quarters of the saved activations where the allocator does not count them."""

    title = "spilling"
    participle = "spilled"
    offer = "it keeps activations elsewhere"
    advice = "spill by hand"
    helps_evaluation = False

    @classmethod
    def describe(cls, plan, level):
        return f"with {level} quarters spilled"

    def levels_to_try(self):
        return [4]

    @contextmanager
    def around_attempt(self, level):
        saved = []

        def pack(tensor):
            saved.append(None)
            return host_copy(tensor) if len(saved) % 4 < level else tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            yield


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    module = ModuleType("oomguard.remedies.spill")
    module.Spill = type("Spill", (Spill,), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    options.REMEDIES.append("spill")
    yield
    options.REMEDIES.remove("spill")
    remedy_class.cache_clear()


def loss(model, image):
    return model(image).square().mean()


@pytest.fixture
def shortage(device):
    model, images = residual_net(8, 4).double(), list(torch.randn(8, 1, 3, 32, 32, dtype=torch.float64))
    needed = device.needed_by(lambda: train(model, images[:2], loss))
    return model, images, device.free(int(0.7 * needed))


def test_it_is_planned_reported_plotted_and_stored(shortage, caplog, tmp_path):
    model, images, limit = shortage

    run = train(model, images, loss, guard={"remedies": ["split", "spill"]}, limit=limit)

    run.assert_same_as(train(model, images, loss))
    assert run.guard.stats.ooms and run.guard.stats.exact and run.guard.stats.remedies == ("spill",)
    assert "Running it whole with 4 quarters spilled." in warnings_in(caplog)[0]
    assert "8 of 8 batches spilled" in run.guard.report() and "spill by hand" in run.guard.report()
    run.guard.plot(tmp_path / "run.svg")
    assert "spilling on" in (tmp_path / "run.svg").read_text()
    assert min(depth for *_, depth in run.guard.state_dict()["remedies"]["training"]["fits"]) < 4
    resumed = Guard(model, remedies=["split", "spill"])
    resumed.load_state_dict(run.guard.state_dict())
    resumed.backward(lambda image: loss(model, image), images[0])
    assert resumed.stats.remedies == ("spill",)


def test_it_is_offered_where_it_is_not_allowed(shortage):
    model, images, limit = shortage

    with pytest.raises(OutOfRemedies, match='Add "spill" to `remedies`: it keeps activations elsewhere'):
        train(model, images, loss, guard={"remedies": ["split"]}, limit=limit)


@pytest.mark.parametrize("order", [["checkpointing", "spill"], ["spill", "checkpointing"]])
def test_each_remedy_is_used_up_before_the_next_begins(order):
    run, most = Run(blocks=3, remedies=order), {"checkpointing": 3, "spill": 4}

    plans = run.batches(12, lambda plan: plan.levels.get(order[1], 0) >= 2, rows=None)

    assert [plan.levels for plan in run.failures[:2]] == [{}, {order[0]: most[order[0]]}]
    assert plans[0].levels == most
    assert plans[-1].levels == {order[0]: most[order[0]], order[1]: 2}


@pytest.mark.parametrize("name", options.REMEDIES)
def test_every_remedy_has_its_words(name):
    remedy = remedy_class(name)

    assert remedy.title and remedy.participle and remedy.offer
    assert remedy.advice.format(smallest_micro_batch=4)


def test_a_check_enters_both_of_a_remedys_context_managers_or_neither(device, monkeypatch):
    model, batches, entered, seen = network(), padded_batches(1, 8), CallLogger(), CallLogger()

    @contextmanager
    def noting(name, *_):
        entered.append(name)
        try:
            yield
        finally:
            entered.remove(name)

    def noted_loss(model, batch):
        seen.append(tuple(entered))
        return token_loss(model, batch)

    monkeypatch.setattr(Spill, "around_attempt", partial(noting, "attempt"))
    monkeypatch.setattr(Spill, "around_forward", partial(noting, "forward"))
    limit = room_for(3, model, batches[0])
    run = train(model, batches, noted_loss, guard={"remedies": ["spill", "split"]}, limit=limit)

    assert run.guard.stats.remedies == ("split", "spill")
    assert set(seen) == {(), ("attempt", "forward")}


def test_a_caveat_needs_a_known_code_and_counts_as_chosen():
    with pytest.raises(ValueError, match="'rounded' to `CODES`"):
        type("Rounding", (Spill,), {"caveat": Caveat("rounded", "Activations were rounded.")})

    lossy = type("Rounding", (Spill,), {"caveat": Caveat("bf16", "Activations were rounded.")})

    assert lossy.caveat.level == "inexact" and not lossy.caveat.is_forbidden_by("auto")
