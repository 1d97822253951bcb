"""`with oomguard.offload():` around any code, and the ways in which code gets past the dispatcher."""

import copy
import ctypes
import io
import itertools
import os
import sys
import threading
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import oomguard
from oomguard.diagnostics.device import usage
from oomguard.paging import pointers
from oomguard.paging.page_table import is_offloaded, page_table_of
from tests import emucuda, tinydevice
from tests.paging import jobs
from tests.paging.jobs import MIB, SAME, card, on_host
from tests.sweeps import allocations, refusing

pytestmark = pytest.mark.cuda


def filled(value, mib=8):
    return torch.full((mib * MIB // 4,), float(value), device="cuda")


def crowd():
    """Needs the whole card for a moment, which pushes out whatever may move."""
    seed = filled(1, 16)
    return sum(float(one[0]) for one in [seed + index for index in range(6)])


def second_derivatives():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Dropout(0.1)) for _ in range(12)))
    inputs = torch.randn(8192, 64).double().cuda().requires_grad_()
    (slope,) = torch.autograd.grad(model.double().cuda()(inputs).sum(), inputs, create_graph=True)
    slope.square().mean().backward()
    return [one.grad for one in model.parameters() if one.grad is not None]


def inference():
    model = jobs.lora().model.cuda()
    with torch.inference_mode():
        return [model(torch.ones(2, 3, 768).double().cuda()).transpose(0, 1).reshape(-1) for _ in range(3)]


def views_and_writes():
    flat = filled(1, 32)
    first, second = flat.chunk(2)
    crowd()
    total = first * 2
    second.view(-1, 4)[:, 1].add_(5)
    torch._foreach_mul_([first], 3)
    return [total[:8], (first + second)[:8], flat.sum()]


def copies_and_files():
    model = jobs.lora(layers=12).model.cuda()
    torch.save(model.state_dict(), file := io.BytesIO())
    loaded, twin = torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(model)
    assert "cuda" in repr(twin[0].base.weight)
    return [
        *loaded.values(),
        *twin.parameters(),
        torch.tensor(torch.ones(16 * MIB).numpy(), device="cuda").sum(),
    ]


def sparse_products():
    links = (
        torch.sparse_coo_tensor(torch.randint(50_000, (2, 200_000)), torch.ones(200_000).double())
        .coalesce()
        .cuda()
    )
    table = torch.randn(50_000, 32).double().cuda().requires_grad_()
    hops = list(
        itertools.accumulate(range(4), lambda hidden, _: torch.sparse.mm(links, hidden), initial=table)
    )
    torch.stack(hops).square().mean().backward()
    return [table.grad]


def resized_results():
    results = [torch.empty(0, device="cuda") for _ in range(6)]
    for index, result in enumerate(results):
        torch.add(filled(1, 12), index, out=result)
    return results


def forward_derivatives():
    return torch.func.jvp(lambda tensor: tensor.sin() * 2 + crowd(), (filled(1),), (filled(2),))


def branches():
    crowd()
    return [torch.cond(filled(1).sum() > 0, lambda one: one.sin(), lambda one: one.cos(), (filled(2, 1),))]


def lazy_layers():
    model = nn.Sequential(*(nn.LazyLinear(1024) for _ in range(24))).cuda()
    return [model(torch.ones(2, 1024, device="cuda"))]


CODE = [second_derivatives, inference, views_and_writes, copies_and_files, sparse_products, resized_results]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks", "ignore:`torch.jit.script` is")
@pytest.mark.parametrize("code", [*CODE, forward_derivatives, branches, lazy_layers])
def test_any_code_gives_the_same_values(code):
    def run():
        torch.manual_seed(0)
        return [tensor.detach().cpu() for tensor in code()]

    expected = run()

    with card(42 * MIB), pytest.raises(torch.OutOfMemoryError):
        run()
    with card(42 * MIB), oomguard.offload():
        found = run()

    torch.testing.assert_close(found, expected, **SAME)


@pytest.mark.emulated
@pytest.mark.usefixtures("device")
def test_any_allocation_may_fail():
    def run(limit, around):
        torch.manual_seed(0)
        with limit, around:
            model = nn.Sequential(
                nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(0.5), nn.Linear(32, 32)
            ).cuda()
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(2):
                rows = torch.randn(16, 32, device="cuda")[torch.randperm(16, device="cuda")]
                (model(rows).square().mean() * torch.tensor(2.0, device="cuda")).backward()
                optimizer.step()
        return on_host(model)

    expected = run(nullcontext(), nullcontext())
    for room in (None, 12_000):  # With that little, it is paging when the allocation fails.
        for n in allocations():
            with nullcontext() if room is None else tinydevice.free(room):
                before = tinydevice.allocations()
                found = run(refusing(n), oomguard.offload())
            torch.testing.assert_close(found, expected, **SAME)
            if tinydevice.allocations() - before <= n:
                break
        assert n > 50


@pytest.mark.emulated
@pytest.mark.parametrize("taken", ["before the block", "in the block", "in an earlier block"])
def test_a_tensor_whose_address_was_taken_stays_there(taken):
    """The address is kept where Python cannot see it, except when it is older than the pager."""
    with card(42 * MIB):
        with nullcontext() if taken == "before the block" else oomguard.offload():
            kept, other = filled(7), filled(1)
            address = kept.data_ptr() if taken == "before the block" else str(kept.data_ptr())
            if taken == "in the block":
                crowd()
        with oomguard.offload():
            crowd()
            assert is_offloaded(other) and ctypes.c_float.from_address(int(address)).value == 7
            assert emucuda.is_on_card(kept)


@pytest.mark.parametrize(
    "holder",
    [
        torch.from_dlpack,
        lambda tensor: torch.tensor([tensor.data_ptr()], device="cuda"),
        lambda tensor: (ctypes.c_void_p * 1)(tensor.data_ptr()),
    ],
    ids=["DLPack", "a table on the GPU", "a C array"],
)
def test_a_tensor_that_is_known_by_its_address_stays_there(holder):
    with card(42 * MIB):
        kept, others = filled(7), [filled(1, 2) for _ in range(4)]
        held = holder(kept)
        with oomguard.offload():
            crowd()

        assert held is not None and any(map(is_offloaded, others)) and not is_offloaded(kept)


def test_an_allocation_moves_nothing():
    """An extension takes read-only addresses, which leave no trace, and then allocates its results."""
    with card(42 * MIB), oomguard.offload():
        operand = filled(7)
        results = [torch.empty(16 * MIB, dtype=torch.uint8, device="cuda") for _ in range(4)]

        assert is_offloaded(results[-1]) and not any(map(is_offloaded, [operand, results[0]]))


@pytest.mark.emulated
@pytest.mark.parametrize("writer", ["a raw kernel", "another thread"])
def test_a_write_that_the_pager_does_not_see_leaves_no_stale_copy(writer):
    with card(42 * MIB), oomguard.offload():
        tensor = filled(1)
        crowd()
        assert is_offloaded(tensor) and (tensor * 2)[0] == 2
        if writer == "a raw kernel":
            ctypes.c_float.from_address(tensor.data_ptr()).value = 5
        else:
            thread = threading.Thread(target=torch._foreach_lerp_, args=([tensor], [filled(9)], 0.5))
            thread.start()
            thread.join()

        assert (tensor * 2)[0] == 10


def test_a_guard_inside_the_block_leaves_another_dispatch_mode_working():
    model, rows = torch.nn.Linear(8, 8, bias=False).cuda(), torch.ones(4, 8).cuda()
    guard = oomguard.Guard(model)

    with oomguard.offload():
        with FlopCounterMode(display=False) as counter:
            guard.run(model, rows)
        assert guard.run(lambda part: part + torch.tensor(1, device="cuda"), rows).sum() == 64

    assert counter.get_total_flops() == 2 * 4 * 8 * 8


def test_a_thread_may_read_what_moves():
    def read():
        while not done.is_set():
            seen.update(tensor[:: 2**16].cpu().tolist())

    seen, done = set(), threading.Event()
    with card(42 * MIB):
        tensor, thread = filled(3), threading.Thread(target=read)
        thread.start()
        try:
            for _ in range(8):
                with oomguard.offload():
                    crowd()
                assert page_table_of(tensor.device).bring_back(page_table_of(tensor.device).offloaded())
        finally:
            done.set()
            thread.join()

    assert seen == {3}


def test_a_move_does_not_wait_for_a_thread_that_only_waits(monkeypatch):
    """As tqdm's does."""
    done, pauses = threading.Event(), []
    thread = threading.Thread(target=done.wait)
    thread.start()
    while sys._current_frames()[thread.ident].f_code.co_name != "wait":
        pass
    monkeypatch.setattr(pointers.threading, "enumerate", lambda: [thread])
    monkeypatch.setattr(pointers, "_activity_of", lambda one: pauses.append(one) or (False, 0))
    try:
        pointers.wait_for_other_threads()
    finally:
        done.set()
        thread.join()

    assert not pauses


def test_the_next_weights_are_fetched_ahead(monkeypatch):
    model, rows, streams = jobs.lora().model, torch.ones(2, 768).double().cuda(), []
    copy_ = torch.Tensor.copy_
    with card(42 * MIB), oomguard.offload(), torch.no_grad():
        model.cuda()
        for _ in range(3):
            model(rows)

        def noting(target, source):
            streams.extend([torch.cuda.current_stream()] * (target.nbytes > MIB))
            return copy_(target, source)

        monkeypatch.setattr(torch.Tensor, "copy_", noting)
        model(rows)

    assert len(streams) > 12 and streams.count(torch.cuda.current_stream()) <= 1


@pytest.mark.emulated
def test_activations_cross_the_bus_little_more_than_they_must():
    job = jobs.stack()
    need = job.need()
    with card(need / 3), oomguard.offload():
        steps = job.steps()
        for _ in range(4):
            next(steps)
        with emucuda.counting() as added:
            next(steps)

    batch = sum(tensor.nbytes for tensor in job.batch)
    crossings = added["bytes_to_host"], added["bytes_to_device"] + added["bytes_read_in_place"] - batch
    assert max(crossings) < 1.2 * (need - need / 3)


def test_a_guard_inside_keeps_its_quicker_remedies():
    model, rows = nn.Linear(8, 1024).cuda(), torch.ones(32, 512, 8)
    guard = oomguard.Guard(model)

    with card(42 * MIB), oomguard.offload():
        guard.backward(lambda part: model(part).tanh().mean(), rows)
        assert crowd() == 21

    assert guard.stats.remedies == ("split",)


@pytest.mark.emulated
def test_the_pages_go_back_and_a_full_host_is_named():
    with card(42 * MIB):
        with oomguard.offload():
            crowd()
            assert emucuda.registered_bytes() > 32 * MIB
        assert not emucuda.registered_bytes()

        with (
            pytest.raises(torch.OutOfMemoryError, match="The host's memory was the limit"),
            oomguard.offload("1MiB"),
        ):
            crowd()


@pytest.mark.hardware
def test_a_triton_kernel_finds_its_memory():
    double = torch.compile(lambda tensor: F.relu(tensor) * 2)
    double(filled(1))
    with card(42 * MIB):
        with oomguard.offload():
            tensor = filled(3)
            crowd()
            assert is_offloaded(tensor)
            other = filled(0, 16)

        assert double(tensor).mean() == 6 and not other.any()


@pytest.mark.hardware
def test_nothing_that_a_cuda_graph_may_read_moves():
    source, graph = filled(3), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source * 2

    with card(42 * MIB), oomguard.offload():
        crowd()
        graph.replay()

    assert not is_offloaded(source) and result.mean() == 6


def test_the_pool_may_grow_and_shrink_any_number_of_times():
    pool = page_table_of(torch.device("cuda")).pool
    for _ in range(400):
        assert pool.allocate(1024) is not None
        pool.trim()

    assert not pool.counts.reserved


def test_the_gpus_figures_are_right_while_another_thread_trims_the_pool(monkeypatch):
    pool, seen = page_table_of(device := torch.device("cuda")).pool, []
    assert pool.allocate(64 * MIB) is not None
    reader = threading.Thread(target=lambda: seen.append(usage(device).reserved))
    recount = pool._free_what_has_gone

    def recount_late():
        reader.start()
        reader.join(0.5)  # It must wait for the rest of the trim.
        recount()

    with monkeypatch.context() as patches:
        patches.setattr(pool, "_free_what_has_gone", recount_late)
        pool.trim()
    reader.join()

    assert seen == [torch.cuda.memory_reserved()]


def test_transformers_loads_a_model_that_is_larger_than_the_card(tmp_path, monkeypatch):
    """By default it loads on other threads, which the pager does not see."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    monkeypatch.delenv("HF_DEACTIVATE_ASYNC_LOAD", raising=False)
    # It would ask for a negative size, since the emulated card is smaller than the 1.2 GiB that it leaves.
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_: None)
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4, "vocab_size": 64}
    saved = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=4, **sizes))
    saved.save_pretrained(tmp_path)
    load = partial(transformers.LlamaForCausalLM.from_pretrained, tmp_path, device_map="cuda")

    with card(42 * MIB), pytest.raises(torch.OutOfMemoryError):
        load()
    with card(42 * MIB), oomguard.offload():
        model = load()

    assert any(map(is_offloaded, model.parameters())) and "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ
    torch.testing.assert_close(on_host(model), saved.state_dict(), **SAME)
