import weakref
from collections import UserDict, deque
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchmetrics.classification import BinaryAUROC

from oomguard import Guard, OutOfRemedies
from oomguard.diagnostics import leaks
from oomguard.diagnostics.journal import Journal
from oomguard.diagnostics.leaks import LeakWatch, SizeEstimator, measure_variables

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


def run(model, step, steps, every=5, device=CPU):
    """Take steps of which every few meet an OOM, and return the leak that a stop would then find."""
    journal = Journal()
    watch = LeakWatch(model, journal)
    for index in range(steps):
        step(model)
        journal.batches_run += 1
        journal.stats.ooms += index % every == 0
        watch.observe(device, index)
    return watch.find(device)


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
def test_a_leak_is_named_once(caplog, kind):
    step, name, kib = LEAKS[kind]
    leak = run(Net(), step, 40)
    (warning,) = caplog.messages
    assert f"{name} grows by {kib}." in warning and leak.name == name
    assert ("detach" in warning) == (kind in ("graphs", "running total"))


def test_a_local_list_is_named():
    kept = []
    assert run(Net(), lambda m: kept.append(block()), 20).name.startswith("kept (in test_a_local")


def test_a_list_on_a_lightning_callback_is_named():
    class Keeping(L.Callback):
        def __init__(self):
            self.kept = []

    module = L.LightningModule()
    module.trainer = L.Trainer(accelerator="cpu", callbacks=[Keeping()], logger=False)
    assert run(module, lambda m: m.trainer.callbacks[0].kept.append(block()), 20).name == "Keeping.kept"


@pytest.mark.parametrize("rows", [1, 16], ids=["the first OOM stops it", "splits delay the stop"])
def test_a_guarded_loop_that_leaks_stops_with_the_variable_named(device, caplog, rows):
    model, batch = Net(), torch.ones(rows, 4096 // rows, 64)
    guard = Guard(model, remedies=["split"], wait=0, checkpoint_dir=False)

    with device.free(8 * MIB), pytest.raises(OutOfRemedies, match=r"leak\..* Net\.outputs") as stop:
        for _ in range(1000):
            guard.backward(lambda part: model.body(part).mean(), batch)
            model.outputs.append(block())

    assert stop.value.diagnosis.cause == "leak"
    assert ("possible memory leak" in caplog.text) == (rows > 1)


def test_a_healthy_run_measures_nothing(monkeypatch):
    monkeypatch.delattr(leaks, "measure_variables")
    guard = Guard(model := Net())
    for _ in range(20):
        guard.backward(lambda part: model.body(part).mean(), torch.ones(2, 64))
        model.outputs.append(block())


def test_looking_at_locals_keeps_none_alive():
    model, batch = Net(), block()
    alive = weakref.ref(batch)
    measure_variables(model, SizeEstimator(CPU))
    del batch
    assert alive() is None


def test_a_dictionary_of_locals_is_left_whole():
    rate = 0.1
    settings = locals()
    measure_variables(Net(), SizeEstimator(CPU))
    assert settings["rate"] == rate


HEALTHY = {
    "scalars": lambda m: m.outputs.append(torch.ones(())),
    "last batch": lambda m: setattr(m, "joined", block(int(torch.randint(1, 256, ())) * KIB)),
    "the same tensor": lambda m: m.outputs.append(m.outputs[0] if m.outputs else block(MIB)),
    "a window": lambda m: vars(m).setdefault("recent", deque(maxlen=20)).append(block()),
    "a trimmed list": lambda m: setattr(m, "outputs", [*m.outputs[-9:], block()]),
    "spent graphs": lambda m: (m.outputs.append(m.loss()), m.outputs[-1].backward()),
}


@pytest.mark.parametrize("kind", HEALTHY)
def test_what_does_not_keep_growing_is_no_leak(caplog, kind):
    model = Net()
    for _ in range(20):
        HEALTHY[kind](model)
    run(model, HEALTHY[kind], 100)
    assert not caplog.records


def test_a_list_that_is_cleared_between_ooms_is_no_leak(caplog):
    def step(model):
        model.outputs = [*model.outputs, block()] if len(model.outputs) < 29 else []

    run(Net(), step, 300, every=30)
    assert not caplog.records


def test_growth_that_nobody_holds_is_reported_on_an_accelerator(monkeypatch, caplog):
    steps = []
    monkeypatch.setattr(leaks, "in_use", lambda device: (100 + len(steps)) * MIB)
    run(Net(), steps.append, 50, device=torch.device("cuda"))
    assert "outside the model and the loop's variables grows by 1.0 MiB a step" in caplog.text


def test_measurements_become_rare_where_every_batch_has_an_oom(monkeypatch):
    calls = []
    monkeypatch.setattr(leaks, "measure_variables", lambda *_: calls.append(None) or {})
    run(Net(), lambda m: None, 10_000, every=1)
    assert len(calls) < 500


def test_a_large_list_that_holds_itself_is_estimated_from_a_part():
    rows = [[float(index)] * 1000 for index in range(1000)]
    rows.insert(0, rows)
    estimator = SizeEstimator(CPU, python_objects=True)
    assert estimator.measure(rows).bytes == pytest.approx(32 * 10**6, rel=0.1)
    assert estimator._visits < 10_000


def test_a_mapping_that_loads_its_items_on_demand_is_not_asked_for_them():
    class Lazy(dict):
        def values(self):
            raise AssertionError

        items = __iter__ = values

    assert SizeEstimator(CPU).measure([Lazy(a=block()), UserDict(a=block())]).bytes == 128 * KIB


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
    assert run(model, LEAKS["list"][0], 20).name == "Net.outputs"
