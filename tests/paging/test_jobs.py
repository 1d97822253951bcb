"""With default options, what fits in the card and the host together ends with the unlimited run's weights."""

import io
import re
import signal
from functools import partial

import pytest
import torch

import oomguard
from oomguard.paging.page_table import is_offloaded
from oomguard.testing import memory_limit
from tests import emucuda, runs
from tests.paging import jobs
from tests.paging.jobs import MIB, SAME, card, on_host, size_of

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("make", "room"),
    [
        (jobs.lora, lambda job: size_of(job.model) / 3),
        (jobs.full_training, lambda job: size_of(job.model) / 3),
        (jobs.resnet, lambda job: job.need() / 10),
        (jobs.unet, lambda job: job.need() / 10),
        (jobs.graph, lambda job: job.need() / 3),
    ],
    ids=["LoRA", "full AdamW", "BatchNorm", "one image", "one graph"],
)
def test_it_finishes(make, room):
    job = make()
    expected, size = job.train(2)[0], room(job)

    with card(size), pytest.raises(torch.OutOfMemoryError):
        job.train(2)
    with card(size):
        weights, guard = job.train(2, guard={})

    torch.testing.assert_close(weights, expected, **SAME)
    assert guard.stats.exact and guard.stats.remedies and "split" not in guard.stats.remedies


def allocator_ooms():
    return torch.cuda.memory_stats()["num_ooms"]


def test_a_steady_paged_step_meets_no_oom_says_its_cost_and_comes_off(caplog):
    job = jobs.lora()
    steps = job.steps(guard={})
    with card(size_of(job.model) / 3):
        for _ in range(6):
            model, guard = next(steps)
        before = allocator_ooms()
        for _ in range(4):
            next(steps)
        assert allocator_ooms() == before and "offload" in guard.stats.remedies
    assert re.search(r"an offloaded step takes [\d.]+ s.*To be faster, keep the weights", caplog.text)

    for _ in range(45):
        next(steps)

    assert guard.stats.remedies == () and not any(map(is_offloaded, model.parameters()))
    assert not emucuda.active() or not emucuda.registered_bytes()
    torch.testing.assert_close(on_host(model), job.train(54)[0])  # A probe may split its batch.


def test_the_advised_micro_batch_size_needs_no_offloading():
    job = jobs.resnet(rows=64, pixels=128)
    size = job.need() / 4
    with card(size):
        _, guard = job.train(4, guard={"remedies": ["split", "offload"]})
    advised = int(re.search(r"set micro_batch_size=(\d+), if BatchNorm", guard.report())[1])

    del guard
    with card(size):
        _, guard = job.train(2, guard={"micro_batch_size": advised})

    assert guard.stats.remedies == ("split",)


@pytest.mark.parametrize("fraction_set_by", ["memory_limit", "the user"])
def test_the_card_keeps_to_its_memory_fraction(fraction_set_by):
    job, total = jobs.full_training(layers=12), torch.cuda.get_device_properties(0).total_memory
    expected = job.train()[0]
    jobs.start_cublas()
    with memory_limit("44MiB"):
        fraction = torch.cuda.get_per_process_memory_fraction()
        if fraction_set_by == "the user":
            torch.cuda.set_per_process_memory_fraction(fraction := fraction - 2 * MIB / total)
        weights, guard = job.train(guard={})
        torch.cuda.empty_cache()
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(46 * MIB, dtype=torch.uint8, device="cuda")

    torch.testing.assert_close(weights, expected, **SAME)
    assert guard.stats.exact and torch.cuda.get_per_process_memory_fraction() == 1


def test_on_a_side_stream():
    job = jobs.lora(layers=12)
    expected = job.train()[0]

    with torch.cuda.stream(torch.cuda.Stream()), card(size_of(job.model) / 2):
        weights, guard = job.train(guard={})

    torch.testing.assert_close(weights, expected, **SAME)
    assert "offload" in guard.stats.remedies


@pytest.mark.emulated
@pytest.mark.parametrize("is_tiny", [False, True], ids=["activations", "paged"])
def test_a_tower_on_each_of_two_gpus(is_tiny):
    def train(guarded):
        torch.manual_seed(0)
        towers = torch.nn.ModuleList(jobs.full_training(layers=12, width=256).model.to(gpu) for gpu in (0, 1))
        rows, optimizer = torch.randn(1, 2048, 256).double(), torch.optim.SGD(towers.parameters(), 0.1)
        guard = oomguard.Guard(towers, optimizer, remedies=["offload"])

        def loss(batch):
            return (towers[0](batch.to(0)) * towers[1](batch.to(1)).to(0)).mean()

        loss(rows).backward()
        optimizer.zero_grad()
        size = (1 if is_tiny else 40) * MIB if guarded else 2**30
        with emucuda.capacity(size, 0), emucuda.capacity(size, 1):
            for _ in range(3):
                guard.backward(loss, rows) if guarded else loss(rows).backward()
                (guard if guarded else optimizer).step()
                optimizer.zero_grad()
        assert ("offload" in guard.stats.remedies) == guarded
        return on_host(towers)

    torch.testing.assert_close(train(guarded=True), train(guarded=False), **SAME)


@pytest.mark.emulated
def test_fused_state_crosses_the_bus_once_each_way():
    job = jobs.full_training(fused=True)
    steps = job.steps(guard={"grow": False})
    with card(2.6 * size_of(job.model)):
        for _ in range(4):
            _, guard = next(steps)
        with emucuda.counting() as added:
            next(steps)

    state = 2 * size_of(job.model)
    assert added["bytes_to_device"] + added["bytes_read_in_place"] == pytest.approx(state, rel=0.01)
    assert added["bytes_to_host"] + added["bytes_written_in_place"] == pytest.approx(state, rel=0.01)
    assert guard.stats.remedies == ("offload",)


def test_a_checkpoint_from_a_signal_handler_is_whole_at_any_moment():
    job, files = jobs.full_training(layers=12), []
    steps = job.steps(guard={})

    def save(*_):
        torch.save(guard._optimizer.state_dict(), file := io.BytesIO())
        files.append(file)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.03 * (len(files) < 8))

    with card(size_of(job.model) / 2):
        _, guard = next(steps), next(steps)[1]
        earlier = signal.signal(signal.SIGVTALRM, save)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        try:
            count = 1
            while len(files) < 8:
                model, count = next(steps)[0], count + 1
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, earlier)

    for file in files:
        states = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")["state"].values()
        assert all(0 < state["exp_avg_sq"].sum() < 1 for state in states)
    torch.testing.assert_close(on_host(model), job.train(count)[0], **SAME)


def test_paged_memory_that_keeps_growing_is_reported_as_a_leak(caplog):
    model, outputs = torch.nn.Linear(8, 1024).cuda(), []
    guard = oomguard.Guard(model, wait=0)

    def step(batch):
        outputs.append((hidden := model(batch)).detach())
        return hidden.square().mean()

    with card(24 * MIB):
        for _ in range(24):
            guard.backward(step, torch.ones(1, 1024, 8))

    assert any(map(is_offloaded, outputs)) and all(
        torch.equal(one.cpu(), outputs[0].cpu()) for one in outputs
    )
    assert re.search(r"possible memory leak .*outputs", caplog.text)


@pytest.mark.emulated
def test_a_system_that_cannot_pin_says_so_and_still_offloads_activations():
    job = jobs.full_training(layers=32, width=128)
    job.batch = tuple(torch.randn(2, 1, 2048, 128).double())
    expected, train = job.train(2)[0], partial(job.train, 2, guard={"remedies": ["offload"]})
    emucuda.set_pin_limit(MIB)  # Reading a number back takes a few bytes.
    try:
        with card(44 * MIB):
            weights, guard = train()
        with card(4 * MIB), pytest.raises(torch.OutOfMemoryError, match=r"cannot pin|refused to pin"):
            train()
    finally:
        emucuda.set_pin_limit(None)

    torch.testing.assert_close(weights, expected, **SAME)
    assert guard.stats.remedies == ("offload",)


def test_fragmentation_is_cured_before_any_remedy_that_costs(caplog):
    model = torch.nn.Linear(8, 8).cuda()
    guard = oomguard.Guard(model, wait=0)

    def step(batch):
        torch.empty(60 * MIB, dtype=torch.uint8, device="cuda")
        # The first block keeps that segment from being freed, and the second does not fit in its rest.
        for block in [torch.empty(size * MIB, dtype=torch.uint8, device="cuda") for size in (15, 70)]:
            block.zero_()
        return model(batch).sum()

    with torch.cuda.stream(torch.cuda.Stream()), card(104 * MIB):
        guard.backward(step, torch.ones(4, 8))

    assert guard.stats.ooms == 1 and guard.stats.remedies == ()
    assert "expandable segments are on" in " ".join(runs.warnings_in(caplog))


def test_a_convolution_that_finds_no_engine_is_an_oom():
    model = torch.nn.Linear(8, 1).cuda()
    guard = oomguard.Guard(model)

    def step(batch):
        try:
            torch.empty(2**45 * (len(batch) > 2), device="cuda")
        except torch.OutOfMemoryError:
            raise RuntimeError("FIND was unable to find an engine to execute this computation") from None
        return model(batch).mean()

    guard.backward(step, torch.ones(64, 8))

    assert guard.stats.micro_batch_size == 2 and model.bias.grad == 1
