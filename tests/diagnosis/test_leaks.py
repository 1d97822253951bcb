import re
import weakref
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics.classification import BinaryAUROC

from oomguard.diagnostics import leaks
from oomguard.diagnostics.leaks import LeakWatch, SizeEstimator, Trends, measure_variables

CPU = torch.device("cpu")
KIB, MIB = 2**10, 2**20
KEPT = []


def block(size=64 * KIB):
    return torch.ones(size // 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
        self.outputs, self.by_name, self.notes = [], {"logits": []}, SimpleNamespace(seen=[])
        self.total, self.joined = 0, torch.empty(0)
        self.auroc = BinaryAUROC()

    def loss(self):
        return self.body(torch.ones(128, 64)).sum()  # Its graph holds 64 KiB.


def run(model, step, steps, watch=None, epoch=None, at_epoch_end=lambda: None):
    watch = watch or LeakWatch(model)
    for index in range(1, steps + 1):
        step(model)
        watch.observe(CPU, True, index)
        if epoch and index % epoch == 0:
            watch.epoch_ended()
            at_epoch_end()
    return watch


def update_auroc(model):
    model.auroc.update(torch.rand(4096), torch.ones(4096, dtype=torch.long))


def add_to_total(model):
    model.total += model.loss()


LEAKS = {
    "list": (lambda m: m.outputs.append(block()), "Net.outputs", 64),
    "records": (lambda m: m.outputs.append({"a": block(), "b": (block(), 1)}), "Net.outputs", 128),
    "dict of lists": (lambda m: m.by_name["logits"].append(block()), "Net.by_name", 64),
    "dict by step": (lambda m: m.by_name.update({len(m.by_name): block()}), "Net.by_name", 64),
    "helper": (lambda m: m.notes.seen.append(block()), "Net.notes.seen", 64),
    "submodule": (lambda m: vars(m.body[1]).setdefault("maps", []).append(block()), "Net.body.1.maps", 64),
    "small views": (lambda m: m.outputs.append(block()[:1]), "Net.outputs", 64),
    "rows": (lambda m: m.outputs.extend(block().view(32, -1)), "Net.outputs", 64),
    "cat": (lambda m: setattr(m, "joined", torch.cat([m.joined, block()])), "Net.joined", 64),
    "graphs": (lambda m: m.outputs.append(m.loss()), "Net.outputs", 64),
    "running total": (add_to_total, "Net.total", 64),
    "metric": (update_auroc, "Net.auroc (a BinaryAUROC metric)", 48),
    "global": (lambda m: KEPT.append(block()), f"KEPT (a global of {__name__})", 64),
}


@pytest.fixture(autouse=True)
def _nothing_kept():
    yield
    KEPT.clear()


@pytest.mark.parametrize("kind", LEAKS)
def test_a_leak_is_named_once_before_it_kills(device, caplog, kind):
    step, name, kib = LEAKS[kind]
    model = Net()
    watch = LeakWatch(model)
    with device.free(8 * MIB), pytest.raises(torch.OutOfMemoryError):
        run(model, step, 1000, watch)
    (warning,) = caplog.messages
    assert f"{name} grows by" in warning
    leak = watch.find()
    assert leak.name == name and leak.rate == pytest.approx(kib * KIB, rel=0.1)
    assert ("detach" in warning) == (kind in ("graphs", "running total"))
    if kind != "cat":  # Which needs room for a second copy.
        at, left = map(int, re.search(r"at step (\d+).*about (\d+) steps", warning).groups())
        assert at + left == pytest.approx(watch.batches, rel=0.15)


def test_a_local_list_is_named():
    kept = []
    assert run(Net(), lambda m: kept.append(block()), 20).find().name.startswith("kept (in test_a_local")


def test_looking_at_locals_keeps_none_alive():
    model, batch = Net(), block()
    alive = weakref.ref(batch)
    LeakWatch(model).observe(CPU, True, 0)
    del batch
    assert alive() is None


def test_a_dictionary_of_locals_is_left_whole():
    rate = 0.1
    settings = locals()
    LeakWatch(Net()).observe(CPU, True, 0)
    assert settings["rate"] == rate


@pytest.mark.parametrize("cleared", [True, False])
@pytest.mark.parametrize("kind", ["list", "metric"])
def test_what_outlives_epochs_is_reported_long_before_it_matters(caplog, kind, cleared):
    step, name, _ = LEAKS[kind]
    model = Net()

    def clear():
        if cleared:
            model.outputs.clear()
            model.auroc.reset()

    watch = run(model, step, 95, epoch=20, at_epoch_end=clear)
    assert [name in message for message in caplog.messages] == ([] if cleared else [True])
    assert (watch.find() is None) == cleared


HEALTHY = {
    "scalars": lambda m: m.outputs.append(torch.ones(())),
    "last batch": lambda m: setattr(m, "joined", block(int(torch.randint(1, 256, ())) * KIB)),
    "the same tensor": lambda m: m.outputs.append(m.outputs[0] if m.outputs else block(MIB)),
    "a window": lambda m: vars(m).setdefault("recent", deque(maxlen=20)).append(block()),
    "a trimmed list": lambda m: setattr(m, "outputs", [*m.outputs[-9:], block()]),
    "spent graphs": lambda m: (m.outputs.append(m.loss()), m.outputs[-1].backward()),
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_no_alarm_on_a_healthy_run(device, caplog, kind):
    with device.free(8 * MIB):
        watch = run(Net(), HEALTHY[kind], 400, epoch=50)
    assert not caplog.records and watch.find() is None


def test_a_plain_loop_that_clears_its_list_gets_no_alarm(device, caplog):
    def step(model):
        model.outputs = [*model.outputs, block()] if len(model.outputs) < 30 else []

    with device.free(8 * MIB):
        run(Net(), step, 1000)
    assert not caplog.records


def test_a_leak_in_a_late_evaluation_is_seen(device, caplog):
    model = Net()
    watch = run(model, lambda m: None, 3000)
    with device.free(4 * MIB), pytest.raises(torch.OutOfMemoryError):
        for _ in range(100):
            model.outputs.append(block())
            watch.observe(CPU, False, 3000)
    assert "Net.outputs" in caplog.text


def test_a_leak_that_starts_and_kills_between_samples_is_found():
    model = Net()
    watch = run(model, lambda m: None, 3000)
    assert run(model, LEAKS["list"][0], 20, watch).find().name == "Net.outputs"


def test_a_recovery_does_not_hide_a_leak(device, caplog):
    model, step = Net(), LEAKS["list"][0]
    with device.free(8 * MIB):
        watch = run(model, step, 30)
        assert not caplog.records
        watch.after_oom()
        run(model, step, 1, watch)
    assert "Net.outputs" in caplog.text


def test_growth_that_nobody_holds_is_reported_on_an_accelerator(monkeypatch, caplog):
    watch = LeakWatch(Net())
    monkeypatch.setattr(leaks, "in_use", lambda device: (500 + watch.batches) * MIB)
    monkeypatch.setattr(leaks, "room", lambda device, at_most: min(at_most, (300 - watch.batches) * MIB))
    for step in range(300):
        watch.observe(torch.device("cuda"), True, step)
    assert "outside the model and the loop's variables grows by 1.0 MiB a step" in caplog.text


def test_sampling_is_sparse_and_walks_are_bounded(monkeypatch):
    model, visits = Net(), []
    model.outputs = [[float(index)] * 1000 for index in range(1000)]
    model.outputs.append(model.outputs)
    sample = LeakWatch._sample
    monkeypatch.setattr(LeakWatch, "_sample", lambda *args: visits.append(sample(*args)) or visits[-1])
    run(model, lambda m: None, 100_000)
    assert sum(visits) < 300_000


def test_measuring_does_not_rerun_a_checkpointed_block():
    calls = []

    def forward(x):
        calls.append(x.shape)
        return x.tanh()

    output = checkpoint(forward, block().requires_grad_(), use_reentrant=False)
    assert SizeEstimator(CPU).measure(output).bytes >= output.nbytes
    assert len(calls) == 1


def test_unusual_tensors_are_measured():
    eye = torch.eye(8)
    odd = [eye.to_sparse(), eye.to_mkldnn(), eye.to("meta"), nn.UninitializedBuffer()]
    odd.append(torch.nested.nested_tensor([eye, eye[:2]], layout=torch.jagged))
    assert SizeEstimator(CPU).measure(odd).bytes >= 10 * 8 * 4


def test_a_tensor_that_refuses_to_be_read_hides_nothing_else():
    model = Net()
    with torch.no_grad():
        model.flat = model.body[0].weight.view(-1)
        model.body[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="no_grad"):
        print(model.flat.grad_fn)
    assert run(model, LEAKS["list"][0], 20).find().name == "Net.outputs"


def test_growth_counts_python_objects():
    model = Net()
    trends = Trends()
    for step in range(0, 100, 10):
        assert step or trends.fastest(step) is None
        model.outputs += [str(index).rjust(1000) for index in range(1000)]
        model.notes.seen.append(1.0)
        trends.add(measure_variables(model, SizeEstimator(CPU, python_objects=True)), step)
    name, rate = trends.fastest(step)
    assert name == "Net.outputs" and rate == pytest.approx(100_000, rel=0.1)
