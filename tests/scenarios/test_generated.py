"""Generated steps that count, append, log and write, and generated models with state at any depth."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torchmetrics import MeanMetric

from oomguard import Guard, OutOfRemedies
from tests import effort
from tests.runs import CallLogger
from tests.scenarios import base, harness, table

ROWS, FEATURES = 8, 4
# A loss changes at the third batch, and the check is first repeated four split batches after the first.
BATCHES = {"changing": 8}
DEEPEST_RESTORED, LARGEST_RESTORED = 4, 4096
generated = settings(
    max_examples=effort.examples(120),
    derandomize=True,
    database=None,
    phases=[Phase.generate],  # Shrinking would take many minutes.
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


class Helper:
    pass


HOLDERS = {
    "dict": (lambda inner: {"inner": inner}, lambda outer: outer["inner"]),
    "list": (lambda inner: [inner], lambda outer: outer[0]),
    "tuple": (lambda inner: (inner, 1), lambda outer: outer[0]),
    "namespace": (lambda inner: SimpleNamespace(inner=inner), lambda outer: outer.inner),
}


@dataclass(frozen=True)
class State:
    holder: str  # "buffer", "attribute", or what the attribute nests it in.
    depth: int
    size: int
    write: str
    first_batch: int
    is_read: bool


class Stateful(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.state, self.linear = state, nn.Linear(FEATURES, FEATURES)
        value = 0.0 if state.write == "number" else torch.zeros(state.size, dtype=torch.float64)
        if state.holder == "buffer":
            self.register_buffer("value", torch.as_tensor(value).double())
        elif state.holder == "attribute":
            self.value = value
        else:
            self.nest = Helper()
            self.nest.value = value
            for _ in range(state.depth):
                self.nest = HOLDERS[state.holder][0](self.nest)

    def owner(self):
        if self.state.holder not in HOLDERS:
            return self
        found = self.nest
        for _ in range(self.state.depth):
            found = HOLDERS[self.state.holder][1](found)
        return found

    def forward(self, inputs, index):
        owner, write = self.owner(), self.state.write
        if self.training and index >= self.state.first_batch:
            step = inputs.detach().abs().mean()
            if write == "in place":
                owner.value.add_(step)
            elif write == "data":
                owner.value.data.add_(step)
            else:
                owner.value = owner.value + (float(step) if write == "number" else step)
        return self.linear(inputs) * (
            1 + 0.1 * torch.as_tensor(owner.value).mean() if self.state.is_read else 1
        )


class Model(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.first, self.last = (
            Stateful(state),
            nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 3)),
        )

    def forward(self, inputs, index):
        return self.last(self.first(inputs, index))


def separable(outputs, labels, index):
    return F.cross_entropy(outputs, labels)


def coupled(outputs, labels, index):
    return F.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))


def stacked(outputs, labels, index):
    chosen, rejected = (outputs[:, 0] - outputs[:, 0].detach()).view(2, -1)
    return F.softplus(rejected - chosen).mean()


def changing(outputs, labels, index):
    """Its graph stays the same."""
    return F.cross_entropy(outputs - outputs.mean(0).detach() * (index >= 2), labels)


states = st.builds(
    State,
    holder=st.sampled_from(["buffer", "attribute", *HOLDERS]),
    depth=st.integers(0, DEEPEST_RESTORED),
    size=st.sampled_from([1, LARGEST_RESTORED, 40_000, 400_000]),
    write=st.sampled_from(["in place", "data", "replaced", "number"]),
    first_batch=st.integers(0, 3),
    is_read=st.booleans(),
)


def run(model, loss, validates_first, fault, device, options):
    """`fault` is the batch and the allocation to refuse. `options=None` is without a guard."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    guard = None if options is None else Guard(model, optimizer, wait=0, **options)
    if validates_first and guard:
        guard.run(lambda part: model.eval()(part, 0), torch.zeros(ROWS, FEATURES).double())
    model.train()
    for index in range(BATCHES.get(loss.__name__, 5)):
        batch = (
            torch.randn(ROWS, FEATURES, generator=generator).double(),
            torch.randint(3, (ROWS,), generator=generator),
        )
        calls = CallLogger()

        def step(part, index=index, calls=calls):
            calls.append(None)
            outputs = model(part[0], index)
            if guard and fault and fault[0] == index and len(calls) == 1:
                device.fail_in(fault[1])
            return loss(outputs, part[1], index)

        guard.backward(step, batch) if guard else step(batch).backward()
        device.fail_in(None)
        (guard or optimizer).step()
        optimizer.zero_grad()
    return [*model.parameters(), torch.as_tensor(model.first.owner().value)], guard


def compare(device, state, loss, validates_first, fault, options):
    """Whether the weights and the state are equal, and the guard. Raises `OutOfRemedies` if the run stops."""
    device.reset()
    device.set_smallest(1)
    torch.manual_seed(0)
    model = Model(state).double()
    weights, guard = run(model, loss, validates_first, fault, device, options)
    expected, _ = run(model, loss, validates_first, None, device, None)
    assert guard.stats.ooms if fault else guard.stats.remedies == ("split",)
    return all(torch.allclose(a, b, rtol=0, atol=1e-9) for a, b in zip(weights, expected, strict=True)), guard


faults = st.tuples(st.integers(0, 4), st.integers(0, 7))
retried_whole = st.tuples(faults, st.sampled_from([{"remedies": []}, {"remedies": ["checkpointing"]}]))
by_default = st.tuples(faults, st.just({}))
split = st.tuples(st.none(), st.builds(dict, micro_batch_size=st.sampled_from([1, 2, 3, 4])))
any_way = retried_whole | by_default | split


@generated
@given(states, st.sampled_from([separable, coupled, stacked, changing]), st.booleans(), any_way)
def test_the_weights_are_equal_or_the_guard_says_so(device, state, loss, validates_first, how):
    try:
        are_equal, guard = compare(device, state, loss, validates_first, *how)
    except OutOfRemedies:
        return
    assert are_equal or not guard.stats.exact


@generated
@given(states.filter(lambda state: state.size <= LARGEST_RESTORED), st.booleans(), retried_whole | by_default)
def test_caution_does_not_pass_for_correctness(device, state, validates_first, how):
    are_equal, guard = compare(device, state, separable, validates_first, *how)

    assert are_equal and guard.stats.exact, guard.stats.caveats


LOSSES = {
    "mean": F.cross_entropy,
    "sum": lambda scores, y: F.cross_entropy(scores, y, reduction="sum") / 8,
    "root": lambda scores, y: F.cross_entropy(scores, y).sqrt(),
    "centred": lambda scores, y: F.cross_entropy(scores - scores.mean(0), y),
}
# Each takes a tensor with one number for each sample.
COUNTED = {"calls": lambda rows: 1, "samples": len, "total": lambda rows: rows.sum().item()}
APPENDED = {
    "mean": lambda rows: [rows.mean()],
    "number": lambda rows: [rows.mean().item()],
    "tensor": lambda rows: [rows.clone()],
    "rows": lambda rows: rows.tolist(),
}
LOGGED = {"mean": torch.mean, "sum": torch.sum, "max": torch.max, "median": torch.median}
ACTIONS = [
    *(("count", place, amount) for place in ("module", "helper", "closure") for amount in COUNTED),
    *(("append", what) for what in APPENDED),
    *(("report", what) for what in LOGGED),
    *(("report", "metric"), ("write", "a"), ("write", "w")),
]


class Acting(base.Scenario):
    """Its step acts on the inputs before the forward pass, and on the scores after it."""

    batches = 2
    before = after = ()  # A method's name and its arguments, for each action.
    loss_name, injection = "mean", None

    def build(self):
        self.total, self.helper, self.kept = 0, SimpleNamespace(total=0), []
        self.sizes, self.calls, self.mean = [], 0, MeanMetric()
        total = 0

        def add(amount):
            nonlocal total
            total += amount
            return total

        self.add = add

    def state(self):
        return super().state() | {"add": self.add(0)}

    def before_batch(self, index, batch):
        self.index = index

    def step(self, batch):
        self.inject(len(batch["y"]))
        self.act(self.before, batch["x"][:, 0, 0], "inputs")
        scores = self.net(batch["x"])
        self.act(self.after, scores.detach()[:, 0], "scores")
        return LOSSES[self.loss_name](scores, batch["y"])

    def inject(self, size):
        if self.injection == "sizes":
            self.sizes.append(size)
            if self.is_guarded and size > base.ROWS // 2:
                raise table.oom()
        elif self.injection == "calls":
            self.calls += 1
            if self.is_guarded and self.calls == 2:
                raise table.oom()

    def act(self, actions, rows, source):
        for name, *arguments in actions:
            getattr(self, name)(rows, source, *arguments)

    def count(self, rows, source, place, amount):
        if place == "closure":
            self.add(COUNTED[amount](rows))
        else:
            (self if place == "module" else self.helper).total += COUNTED[amount](rows)

    def append(self, rows, source, what):
        self.kept += APPENDED[what](rows)

    def report(self, rows, source, what):
        if what == "metric":
            self.mean.update(rows.mean())
        else:
            self.log(f"{what} of {source}", LOGGED[what](rows), on_step=True, batch_size=len(rows))

    def write(self, rows, source, mode):
        name = source if mode == "a" else f"{source}-{self.index}"
        with open(self.folder / f"{name}.txt", mode) as file:
            file.writelines(f"{value:.4f}\n" for value in rows.tolist())


actions = st.sampled_from(ACTIONS)
steps = st.fixed_dictionaries(
    {
        "stage": st.sampled_from(["train", "validate"]),
        "loss_name": st.sampled_from(list(LOSSES)),
        "before": st.lists(actions, max_size=1),
        "after": st.lists(actions, min_size=1, max_size=3, unique=True),
        "injection": st.sampled_from([None, None, None, "sizes", "calls"]),
    }
)


def names_logged(run):
    return {path[1] for path in run.seen if path[0] == "logged"}


@pytest.mark.any_device(default_device=False)
@pytest.mark.parametrize("framework", ["guard", "lightning"])
@settings(generated, max_examples=effort.examples(40))
@given(steps)
def test_all_is_equal_or_the_run_stops(device, tmp_path_factory, monkeypatch, framework, step):
    """Only a value that training logs may be left out, and only what injects the OOM may be left."""
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("step"))  # A stop may leave a checkpoint.
    injection, kinds = step["injection"], {action[0] for action in step["before"] + step["after"]}
    scenario = type("Step", (Acting,), step | {"fault": base.Raised() if injection else base.Room(0.7)})

    run, plain = harness.run_both(scenario, framework, folder)

    if run.error:
        assert "write" in kinds or injection == "sizes", f"The whole batch can fit: {run.error}"
        harness.assert_stopped(run, plain, injecting=[injection])
    else:
        missing = names_logged(plain) - names_logged(run) if step["stage"] == "train" else set()
        left_out = [name for name in missing if name.startswith(("max", "median"))]
        harness.assert_equal(run, plain, left_out=left_out, injecting=[injection] if injection else [])
