"""The emulator behaves as a GPU does. Tests without the `emulated` mark must pass on a real GPU too."""

import copy
import gc
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pynvml
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests import emucuda

pytestmark = pytest.mark.cuda

ROOT = Path(__file__).parents[2]
MIB = 2**20
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@pytest.fixture(autouse=True)
def _undisturbed():
    """Garbage from earlier tests must not be freed while a test counts bytes, nor a control stay set."""
    gc.collect()
    yield
    if emucuda.active():
        emucuda.fail_in(None)
        emucuda.set_smallest(1)
        for device in range(torch.cuda.device_count()):
            emucuda.set_tensor_limit(None, device)
            emucuda.hold(0, device)


def allocate(size, device=0):
    return torch.empty(size, dtype=torch.uint8, device=device)


def statistic(name, device=0):
    torch.cuda.init()
    return torch.cuda.memory_stats(device)[name]


def leave_room(size, device=0):
    emucuda.set_tensor_limit(statistic("requested_bytes.all.current", device) + size, device)


def refused(message="CUDA out of memory"):
    return pytest.raises(torch.OutOfMemoryError, match=message)


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    finished = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


# Tensors and threads


def test_host_and_device_are_apart():
    before, host = torch.cuda.memory_allocated(), torch.randn(256)
    assert torch.cuda.memory_allocated() == before

    moved = host.cuda()

    assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == before + 1024
    assert moved.data_ptr() != host.data_ptr()
    assert torch.equal((moved * torch.tensor(2.0)).cpu(), host * 2)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        moved + host
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        moved.numpy()


def test_a_storage_can_be_resized():
    before, host = torch.cuda.memory_allocated(), torch.randn(256)
    moved = host.cuda()

    moved.untyped_storage().resize_(4096)
    assert torch.equal(moved.cpu(), host)
    assert torch.cuda.memory_allocated() == before + 4096

    moved.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == before


def start_copying_ones_to_pinned_memory():
    pinned = torch.zeros(4).pin_memory()
    return pinned.copy_(pinned.to("cuda", non_blocking=True) + 1, non_blocking=True)


def test_a_copy_to_pinned_memory_has_arrived_after_a_wait():
    pinned = start_copying_ones_to_pinned_memory()

    torch.cuda.synchronize()

    assert pinned.is_pinned()
    assert pinned.sum() == 4


@pytest.mark.emulated
def test_a_copy_to_pinned_memory_has_not_arrived_before_a_wait():
    pinned = start_copying_ones_to_pinned_memory()

    early = pinned.sum()
    torch.cuda.synchronize()

    assert early == 0


def test_backward_runs_on_the_device_thread():
    weight, threads = torch.ones(2, device="cuda", requires_grad=True), []
    weight.register_hook(lambda _: threads.append(threading.get_ident()))

    weight.square().sum().backward()

    assert len(threads) == 1
    assert threads != [threading.get_ident()]


# Numbers


class Call(nn.Module):
    def __init__(self, function, **options):
        super().__init__()
        self.forward = partial(function, **options)


def output_gradients_and_buffers(module, inputs, device, dtype):
    def move(x):
        return x.to(device, dtype, copy=True).requires_grad_() if x.is_floating_point() else x.to(device)

    model, inputs = copy.deepcopy(module).to(device, dtype), [move(x) for x in inputs]
    output = model(*inputs)
    output = output[0] if isinstance(output, tuple) else output
    output.sin().sum().backward()
    gradients = [x.grad.to_dense() for x in [*inputs, *model.parameters()] if x.requires_grad]
    return [x.cpu().double() for x in [output, *gradients, *model.buffers()]]


def assert_same_as_cpu(module, *inputs, dtype=torch.float64, **tolerance):
    """TF32 does not touch float64. For a 16-bit type, the CPU's side is float32."""
    on_device = output_gradients_and_buffers(module, inputs, "cuda", dtype)
    on_host = output_gradients_and_buffers(module, inputs, "cpu", torch.promote_types(dtype, torch.float32))
    assert_close(on_device, on_host, **tolerance)


@pytest.fixture
def _without_tf32():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    yield
    torch.set_float32_matmul_precision(before)


def each(**makers):
    return pytest.mark.parametrize("make", makers.values(), ids=makers)


@each(
    convolution=lambda: nn.Conv2d(4, 4, 3),
    depthwise=lambda: nn.Conv2d(4, 4, 3, groups=4),
    batch_norm=lambda: nn.BatchNorm2d(4),
    frozen_batch_norm=lambda: nn.BatchNorm2d(4).eval(),
)
def test_layers_for_images(make):
    model = nn.Sequential(make(), nn.MaxPool2d(2), nn.GroupNorm(2, 4), nn.LogSigmoid())

    assert_same_as_cpu(model, torch.randn(3, 4, 8, 8))


@each(
    lstm=lambda: nn.LSTM(16, 4),
    gru=lambda: nn.GRU(16, 4),
    rms_norm=lambda: nn.RMSNorm(16),
    size_from_values=lambda: Call(lambda x: x[x > 0].sort().values.erfc()),
    solver=lambda: Call(lambda x: torch.linalg.lu(x).U),
)
def test_layers_for_sequences(make):
    assert_same_as_cpu(make(), torch.randn(3, 5, 16))


@each(
    dense=lambda: nn.Embedding(9, 4),
    sparse=lambda: nn.Embedding(9, 4, sparse=True),
    bag=lambda: nn.EmbeddingBag(9, 4),
)
def test_embeddings(make):
    assert_same_as_cpu(make(), torch.randint(9, (3, 5)))


@pytest.mark.usefixtures("_without_tf32")
def test_a_transformer_layer():
    layer = nn.TransformerEncoderLayer(16, 2, 8, dropout=0)

    assert_same_as_cpu(layer, torch.randn(3, 5, 16), dtype=torch.float32, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("_without_tf32")
def test_attention_with_a_mask():
    attention = Call(F.scaled_dot_product_attention)
    heads, mask = torch.randn(3, 2, 2, 6, 8), torch.rand(6, 6) > 0.2

    assert_same_as_cpu(attention, *heads, mask, dtype=torch.float32, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_causal_attention_in_16_bits(dtype):
    attention = Call(F.scaled_dot_product_attention, is_causal=True)

    assert_same_as_cpu(attention, *torch.randn(3, 2, 2, 6, 8), dtype=dtype, atol=0.06, rtol=0.03)


def trained(device, make_optimizer):
    torch.manual_seed(0)
    model, inputs = nn.Linear(4, 3).to(device, torch.float64), torch.randn(5, 4).to(device, torch.float64)
    optimizer = make_optimizer(model.parameters(), lr=0.1)
    for _ in range(3):
        model(inputs).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.cpu().state_dict()


@each(
    sgd=torch.optim.SGD, adamw=torch.optim.AdamW, rmsprop=torch.optim.RMSprop, adadelta=torch.optim.Adadelta
)
def test_optimizers(make):
    assert_close(trained("cuda", make), trained("cpu", make))


def test_a_fused_optimizer():
    fused = trained("cuda", partial(torch.optim.Adam, fused=True))

    # The fused kernel keeps its step count in float32.
    assert_close(fused, trained("cpu", torch.optim.Adam), atol=1e-5, rtol=1e-5)


def test_autocast_and_the_scaler():
    model, inputs = nn.Linear(8, 8).cuda(), torch.randn(4, 8, device="cuda")
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cuda", init_scale=2.0**24)
    before = model.weight.detach().clone()

    for _ in range(12):
        with torch.autocast("cuda"):
            output = model(inputs)
            loss = F.cross_entropy(output, torch.arange(4, device="cuda"))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    assert (output.dtype, loss.dtype) == (torch.float16, torch.float32)
    assert scaler.get_scale() < 2**24
    assert model.weight.isfinite().all()
    assert not torch.equal(model.weight, before)


def test_the_device_has_its_own_generator():
    def draw():
        ones = torch.ones(1, 1, 8, 8, device="cuda")
        attended = F.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5)
        return F.dropout(ones) + torch.randn_like(ones) + attended

    host_state, device_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = draw()
    with torch.random.fork_rng(devices=[0]):
        second = draw()

    assert not torch.equal(first, second)
    assert torch.equal(draw(), second)
    torch.cuda.set_rng_state(device_state)
    assert torch.equal(draw(), first)
    assert torch.equal(torch.get_rng_state(), host_state)


# Running out of memory


@contextmanager
def memory_fraction(free):
    """Like `emucuda.capacity`, with the means that a real GPU has."""
    before, total = torch.cuda.get_per_process_memory_fraction(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + free) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)


def uncached_size():
    """A whole number of 2 MiB pages, which no gap between the tensors of other tests can hold."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() + 60 * MIB


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        pytest.param(memory_fraction, "allowed", id="fraction"),
        pytest.param(emucuda.capacity, "Tried to allocate", id="capacity", marks=pytest.mark.emulated),
    ],
)
def test_the_allocator_caches_retries_and_refuses(limit, message):
    size = uncached_size()
    reserved, retries = torch.cuda.memory_reserved(), statistic("num_alloc_retries")

    with limit(size + 40 * MIB):
        allocate(size)
        assert torch.cuda.memory_reserved() == reserved + size

        larger = allocate(size + 20 * MIB)
        assert statistic("num_alloc_retries") == retries + 1

        with refused(message):
            larger + 1


@pytest.mark.emulated
def test_capacity_shrinks_the_card_for_a_while():
    size = uncached_size()
    total = torch.cuda.mem_get_info()[1]

    with emucuda.capacity(size + 40 * MIB):
        allocate(size)
        assert torch.cuda.mem_get_info()[0] == 40 * MIB

    assert torch.cuda.mem_get_info()[1] == total


@pytest.mark.emulated
def test_fail_in_refuses_one_allocation():
    with emucuda.counting() as added:
        emucuda.fail_in(1)
        allocate(16)
        with refused():
            allocate(16)
        allocate(16)

    assert (added["allocations"], added["refusals"]) == (3, 1)


@pytest.mark.emulated
def test_the_tensor_limit_is_exact_to_the_byte():
    ooms = statistic("num_ooms")
    leave_room(1001)

    with emucuda.counting() as added:
        held = [allocate(1000), allocate(1)]
        with refused("Tried to allocate"):
            allocate(1)
        held.clear()
        allocate(1001)
        emucuda.set_tensor_limit(None)
        allocate(1002)

    assert added["refusals"] == statistic("num_ooms") - ooms == 1


@pytest.mark.emulated
def test_the_tensor_limit_holds_for_a_resized_storage():
    storage = allocate(0).untyped_storage()
    leave_room(1000)

    with refused():
        storage.resize_(1001)
    storage.resize_(1000)


@pytest.mark.emulated
def test_the_tensor_limit_holds_in_backward():
    loss = torch.ones(256, device="cuda", requires_grad=True).square().sum()
    leave_room(512)

    with refused():
        loss.backward()


@pytest.mark.emulated
def test_each_device_has_its_own_tensor_limit():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs --devices 2")
    leave_room(0, device=1)

    allocate(1, device=0)
    with refused():
        allocate(1, device=1)


@pytest.mark.emulated
@pytest.mark.parametrize("arm", [emucuda.fail_in, leave_room])
def test_small_allocations_are_neither_refused_nor_counted(arm):
    emucuda.set_smallest(16)
    arm(0)

    with emucuda.counting() as added:
        allocate(15)
        with refused():
            allocate(16)

    assert (added["allocations"], added["refusals"]) == (1, 1)


@pytest.mark.emulated
@pytest.mark.parametrize("control", [emucuda.set_tensor_limit, emucuda.set_total, emucuda.hold])
def test_a_control_refuses_a_device_that_is_not_there(control):
    with pytest.raises(ValueError, match="no device"):
        control(MIB, device=torch.cuda.device_count())


# Counters


@pytest.mark.emulated
def test_launches_waits_and_copies_are_counted():
    values = torch.ones(4, device="cuda")

    with emucuda.counting() as added:
        assert (values * 2).cpu().cuda()[0].item() == 2

    expected = {"launches": 1, "syncs": 3, "copies": 3, "bytes_to_device": 16, "bytes_to_host": 20}
    assert {name: added[name] for name in expected} == expected


@pytest.mark.emulated
def test_a_foreach_operator_is_one_launch():
    weights = [torch.ones(3, device="cuda") for _ in range(9)]

    with emucuda.counting() as added:
        torch._foreach_mul_(weights, 2)

    assert (added["launches"], added["allocations"]) == (1, 0)
    assert weights[8].sum() == 6


# Processes


@pytest.fixture
def card():
    """NVML's handle for `cuda:0`."""
    pynvml.nvmlInit()
    yield pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    pynvml.nvmlShutdown()


def bytes_by_process(card):
    return {user.pid: user.usedGpuMemory for user in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}


@contextmanager
def child_holding(size):
    code = f"import torch; x = torch.empty({size}, dtype=torch.uint8, device=0); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout.readline()
        yield child
        child.communicate(b"\n")


def test_processes_share_the_card(card):
    free = torch.cuda.mem_get_info()[0]

    with child_holding(64 * MIB):
        assert torch.cuda.mem_get_info()[0] <= free - 64 * MIB
        assert pynvml.nvmlDeviceGetMemoryInfo(card).used >= 64 * MIB


@pytest.mark.emulated
def test_nvml_lists_exactly_what_each_process_holds(card):
    """A real card adds the cost of a context, and in a container it lists other process ids."""
    free = torch.cuda.mem_get_info()[0]

    with child_holding(64 * MIB) as child:
        emucuda.hold(MIB)
        assert bytes_by_process(card)[child.pid] == 64 * MIB
        assert MIB in bytes_by_process(card).values()
        assert pynvml.nvmlDeviceGetMemoryInfo(card).free == free - 65 * MIB
        emucuda.hold(0)

    assert torch.cuda.mem_get_info()[0] == free


OWN_CARDS = """
import subprocess, sys
from tests import emucuda

REPORT = '''
import pynvml
pynvml.nvmlInit()
print(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used, flush=True)
'''
exec(REPORT)
emucuda.use_own_cards()
exec(REPORT)
emucuda.hold(7)
subprocess.run([sys.executable, "-c", REPORT], check=True)
"""


@pytest.mark.emulated
def test_a_process_can_take_cards_of_its_own(card):
    emucuda.hold(MIB)
    used = pynvml.nvmlDeviceGetMemoryInfo(card).used

    shared, own, seen_by_its_child = map(int, run_python("-c", OWN_CARDS).split())

    assert (shared, own, seen_by_its_child) == (used, 0, 7)
    assert pynvml.nvmlDeviceGetMemoryInfo(card).used == used


@pytest.mark.emulated
def test_it_is_too_late_for_own_cards_once_cuda_has_started():
    torch.cuda.init()

    with pytest.raises(RuntimeError, match="before CUDA starts"):
        emucuda.use_own_cards()


USE_AN_EXPANDABLE_SEGMENT = """
import torch
x = torch.ones(2**23, device=0)
assert x.sum() == 2**23 and torch.cuda.memory_snapshot()[0]["is_expandable"]
del x
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() == 0
print(torch.cuda.device_count(), *torch.cuda.mem_get_info())
"""


def test_expandable_segments():
    run_python("-c", USE_AN_EXPANDABLE_SEGMENT, **EXPANDABLE)


@pytest.mark.emulated
def test_a_nested_emulator_has_its_own_cards_and_gets_all_memory_back():
    emucuda.hold(MIB)
    launcher = ["-m", "tests.emucuda", "--memory", "512MiB", "--devices", "3"]

    printed = run_python(*launcher, "-c", USE_AN_EXPANDABLE_SEGMENT, **EXPANDABLE)

    assert [int(word) for word in printed.split()] == [3, 512 * MIB, 512 * MIB]


def compare_ddp_with_one_process(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    device = rank % torch.cuda.device_count()
    model, inputs = nn.Linear(4, 2).double(), torch.randn(2, 3, 4).double()
    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model).to(device), device_ids=[device])

    wrapped(inputs[rank]).square().mean().backward()
    model(inputs).square().mean().backward()

    # The detour through device 0 checks a copy between devices.
    assert_close(wrapped.module.weight.grad.to(0).cpu(), model.weight.grad)
    torch.distributed.barrier()
    # A thread of gloo that frees a tensor while Python shuts down aborts the process.
    os._exit(0)


def test_ddp_on_gloo(tmp_path):
    torch.multiprocessing.spawn(compare_ddp_with_one_process, (tmp_path / "store",), nprocs=2)
