"""Generated models with state, and losses: the weights are equal, or the guard says that they may not be."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from oomguard import Guard, OutOfRemedies

ROWS, FEATURES = 8, 4
# A loss changes at the third batch, and the check is first repeated four split batches after the first.
BATCHES = {"changing": 8}
DEEPEST_RESTORED, LARGEST_RESTORED = 4, 4096
generated = settings(
    max_examples=120,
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
        calls = []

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
    return list(model.parameters()), guard


def compare(device, state, loss, validates_first, fault, options):
    """Whether the weights are equal, and the guard. Raises `OutOfRemedies` if the run stops."""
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
split = st.one_of(
    st.tuples(faults, st.just({})),
    st.tuples(st.none(), st.builds(dict, micro_batch_size=st.sampled_from([1, 2, 3, 4]))),
)


@generated
@given(states, st.sampled_from([separable, coupled, stacked, changing]), st.booleans(), retried_whole | split)
def test_the_weights_are_equal_or_the_guard_says_so(device, state, loss, validates_first, how):
    try:
        are_equal, guard = compare(device, state, loss, validates_first, *how)
    except OutOfRemedies:
        return
    assert are_equal or not guard.stats.exact


@generated
@given(states.filter(lambda state: state.size <= LARGEST_RESTORED), st.booleans(), st.data())
def test_caution_does_not_pass_for_correctness(device, state, validates_first, data):
    # A buffer is part of the result, even if the step never reads it.
    may_split = not state.is_read and state.holder != "buffer"
    how = data.draw(retried_whole | split if may_split else retried_whole)

    are_equal, guard = compare(device, state, separable, validates_first, *how)

    assert are_equal and guard.stats.exact, guard.stats.caveats
