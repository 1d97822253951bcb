"""Code that cannot run twice, and models that are larger than the card, in each framework."""

import copy
from contextlib import nullcontext

import lightning.pytorch as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oomguard
from tests import emucuda
from tests.integrations import modules, trainers
from tests.integrations.loops import fresh_accelerator
from tests.paging import jobs
from tests.paging.jobs import MIB, SAME, card, on_host, size_of
from tests.runs import CallLogger

pytestmark = pytest.mark.cuda

ROOM = 44 * MIB
CLOSE = {"rtol": 1e-7, "atol": 1e-9}  # For a step that may be split.
SMALL, LARGE = 8, 2048  # Positions. A large batch takes 16 MiB at each layer.


def network():
    return nn.Sequential(
        nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 4)
    ).double()


def batches(lengths):
    return [torch.randn(4, length, 4, dtype=torch.float64) for length in lengths]


def mixing(student, teacher, rows):
    rows.mul_(0.7).add_(rows.flip(0), alpha=0.3)
    return student(rows).square().mean()


def averaging(student, teacher, rows):
    for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
        slow.data = 0.9 * slow.data + 0.1 * fast.data
    return F.mse_loss(student(rows), teacher(rows + 1))


def averaging_last(student, teacher, rows):
    loss = F.mse_loss(student(rows), teacher(rows + 1))
    with torch.no_grad():
        torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.1)
    return loss


def rebinding(student, teacher, rows):
    for slow, fast in zip(teacher[::2], student[::2], strict=True):
        slow.weight = nn.Parameter(0.9 * slow.weight + 0.1 * fast.weight, requires_grad=False)
    return F.mse_loss(student(rows), teacher(rows + 1))


def replacing(student, teacher, rows):
    rows.data = 2 * rows.data
    return student(rows).square().mean()


@pytest.mark.parametrize("when", ["first", "large", "neighbour"])
@pytest.mark.parametrize("step", [mixing, replacing, averaging, averaging_last, rebinding])
def test_a_step_that_overwrites(step, when):
    """A neighbour takes the memory of batches that had fitted."""
    lengths = {"first": [LARGE] * 3, "large": [SMALL] * 40 + [LARGE, SMALL, LARGE], "neighbour": [LARGE] * 6}[
        when
    ]

    def train(guarded):
        torch.manual_seed(0)
        student, teacher = network().cuda(), network().cuda().requires_grad_(False)
        optimizer = torch.optim.SGD(student.parameters(), 0.1)
        model = nn.ModuleList([student, teacher]) if step is rebinding else student
        guard, data = oomguard.Guard(model, optimizer, wait=0), batches(lengths)
        for part in [data[:3], data[3:]]:
            is_short = guarded and (when != "neighbour" or part[0] is not data[0])
            with card(ROOM) if is_short else nullcontext():
                for rows in map(torch.Tensor.cuda, part):
                    if guarded:
                        guard.backward(lambda rows: step(student, teacher, rows), rows)
                    else:
                        step(student, teacher, rows).backward()
                    (guard if guarded else optimizer).step()
                    optimizer.zero_grad()
        assert bool(guard.stats.ooms) == guarded and guard.stats.exact
        return on_host(student), on_host(teacher)

    torch.testing.assert_close(train(guarded=True), train(guarded=False), **CLOSE)


@pytest.mark.emulated
@pytest.mark.parametrize("step", [mixing, averaging, averaging_last, rebinding])
def test_a_neighbour_comes_in_the_middle_of_such_a_step(step):
    """Until then the GPU had room to spare."""

    def train(guarded):
        torch.manual_seed(0)
        student, teacher = network().cuda(), network().cuda().requires_grad_(False)
        model = nn.ModuleList([student, teacher])
        guard = oomguard.Guard(model, torch.optim.SGD(student.parameters(), 0.1), wait=0, enabled=guarded)

        def meets_neighbour(rows):
            loss = step(student, teacher, rows)
            if guarded and index == 2 and not guard.stats.ooms:
                torch.cuda.empty_cache()
                emucuda.hold(torch.cuda.mem_get_info()[0])
            return loss

        for index, rows in enumerate(map(torch.Tensor.cuda, batches([LARGE] * 4))):  # noqa: B007
            guard.backward(meets_neighbour, rows)
            guard.step()
            model.zero_grad()
        assert bool(guard.stats.ooms) == guarded and guard.stats.exact
        return on_host(model)

    expected = train(guarded=False)
    try:
        torch.testing.assert_close(train(guarded=True), expected, **CLOSE)
    finally:
        emucuda.hold(0)


@pytest.mark.emulated
@pytest.mark.parametrize(("room", "grows"), [(56 * MIB, False), (120 * MIB, True)])
def test_the_copies_of_a_teacher_are_never_the_reason_for_a_remedy(room, grows):
    """They never fit, or no longer do once the step `grows` with no notice."""

    def train(guarded):
        torch.manual_seed(0)
        student, teacher = nn.Linear(4, 4).cuda(), nn.Parameter(torch.zeros(8 * MIB, device="cuda"), False)
        guard = oomguard.Guard(student, torch.optim.SGD(student.parameters(), 0.1), wait=0, enabled=guarded)

        def step(rows):
            teacher.add_(1)
            torch.empty(room - 12 * MIB if index >= 3 or not grows else 0, dtype=torch.uint8, device="cuda")
            return (student(rows) - teacher[0]).square().mean()

        with card(room):
            for index in range(6):  # noqa: B007
                guard.backward(step, torch.randn(4, 4).cuda())
                assert not guard.stats.remedies
                guard.step()
                student.zero_grad()
        assert guard.stats.ooms == (guarded and grows)
        return on_host(student), teacher.cpu()

    torch.testing.assert_close(train(guarded=True), train(guarded=False), **SAME)


def test_a_moving_average_in_compiled_code_cannot_be_undone_and_stops():
    student, teacher = network().cuda(), network().cuda().requires_grad_(False)

    @torch.compile(backend="aot_eager")
    def update():
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.1)

    def step(rows):
        update()
        return F.mse_loss(student(rows), teacher(rows))

    with card(ROOM), pytest.raises(oomguard.OutOfRemedies, match="before the guard could save them"):
        oomguard.Guard(student, wait=0).backward(step, batches([LARGE])[0])


def test_overlapping_fields_still_overlap_in_a_micro_batch():
    def step(pair):
        pair[0].mul_(2)
        return model(pair[0] + pair[1]).square().mean()

    model, rows = network().cuda(), batches([LARGE])[0].cuda()
    expected = torch.autograd.grad(step(((own := rows.clone())[:, :-1], own[:, 1:])), model.parameters())
    guard = oomguard.Guard(model, wait=0)

    with card(ROOM):
        guard.backward(step, (rows[:, :-1], rows[:, 1:]))

    assert guard.stats.remedies == ("split",)
    torch.testing.assert_close([one.grad for one in model.parameters()], list(expected), **CLOSE)


def fit(module, data, guarded, *callbacks, room=ROOM, ckpt_path=None, **options):
    guard = oomguard.OOMGuard(wait=0)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 1, "enable_checkpointing": False} | quiet | options
    trainer = L.Trainer(accelerator="cuda", devices=1, callbacks=[*callbacks, *[guard] * guarded], **options)
    torch.manual_seed(1)
    with card(room) if room else nullcontext():
        trainer.fit(copy.deepcopy(module), modules.loader(data), ckpt_path=ckpt_path)
    return trainer, guard


def assert_survives(module, data, *callbacks, room=ROOM):
    plain, _ = fit(module, data, False, *copy.deepcopy(callbacks), room=None)
    with pytest.raises(torch.OutOfMemoryError):
        fit(module, data, False, *copy.deepcopy(callbacks), room=room)

    guarded, guard = fit(module, data, True, *callbacks, room=room)

    torch.testing.assert_close(on_host(guarded.lightning_module), on_host(plain.lightning_module), **SAME)
    assert guard.stats.ooms and guard.stats.exact
    return guard


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = network(), network()

    def training_step(self, real):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn_like(real))
        for_critic.zero_grad()
        self.manual_backward(
            F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(real)).mean()
        )
        for_critic.step()
        for_generator.zero_grad()
        self.manual_backward(loss := F.softplus(-self.critic(fake)).mean())
        for_generator.step()
        self.log("loss", loss)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.generator, self.critic)]


@pytest.mark.parametrize(
    "lengths", [[LARGE] * 3, [SMALL] * 40 + [LARGE, SMALL, LARGE]], ids=["first", "later"]
)
def test_manual_optimization_as_people_write_it(lengths):
    guard = assert_survives(Gan(), batches(lengths))

    assert "offloaded" in guard.report()


class ManualRegression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.model = False, jobs.full_training(layers=16).model

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.model(batch).square().mean())
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def test_manual_optimization_of_a_model_that_is_larger_than_the_card():
    assert_survives(ManualRegression(), list(torch.randn(3, 4, 768).double()))


class Regression(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.register_buffer("seen", torch.zeros((), dtype=torch.float64))

    def training_step(self, batch):
        return self.model(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW([one for one in self.parameters() if one.requires_grad])


class Previews(L.Callback):
    """It adds to a buffer first, so running it twice would show."""

    def preview(self, module, positions):
        module.seen += 1
        module.seen += (
            module.model(torch.ones(4, positions, 4, dtype=torch.float64, device="cuda")).mean().detach()
        )


class AtTheEnd(Previews):
    def on_train_epoch_end(self, trainer, module):
        self.preview(module, 2 * LARGE)


class ForEachBatch(Previews):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.preview(module, 32 * batch.shape[1])


@pytest.mark.parametrize("callback", [AtTheEnd, ForEachBatch])
def test_a_callback(callback):
    assert_survives(Regression(network()), batches([SMALL] * 20 + [LARGE // 16, SMALL]), callback())


def test_an_ordinary_step_and_its_hooks_run_bare_and_stay_compiled():
    modes, compiled = CallLogger(), CallLogger()

    class Watches(L.Callback):
        def on_train_batch_end(self, *_):
            modes.append(torch._C._len_torch_dispatch_stack())

    def backend(graph, _):
        compiled.append("compile")
        return lambda *inputs: compiled.append(torch._C._len_torch_dispatch_stack()) or graph(*inputs)

    step = torch.compile(lambda batch: batch.sin(), backend=backend)

    class Compiled(Regression):
        def training_step(self, batch):
            return super().training_step(step(batch))

    fit(Compiled(network()), batches([SMALL] * 6), True, Watches(), room=None)

    assert list(modes) == [1] + [0] * 5 and list(compiled) == ["compile", 1] + [0] * 5


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_lightning_trains_saves_and_resumes_a_model_that_is_larger_than_the_card(tmp_path):
    module, data = Regression(jobs.full_training(layers=16).model), list(torch.randn(2, 4, 768).double())
    room = size_of(module) / 3
    plain, _ = fit(module, data, False, room=None, max_epochs=2, gradient_clip_val=0.1)
    saver = L.callbacks.ModelCheckpoint(tmp_path, "last")
    fit(module, data, True, saver, room=room, enable_checkpointing=True, gradient_clip_val=0.1)

    resumed, guard = fit(
        module, data, True, room=room, max_epochs=2, gradient_clip_val=0.1, ckpt_path=tmp_path / "last.ckpt"
    )

    torch.testing.assert_close(on_host(resumed.lightning_module), on_host(plain.lightning_module), **SAME)
    assert guard.stats.exact and "offload" in guard.stats.remedies


def test_accelerate_does_too(tmp_path):
    job = jobs.full_training(layers=16)

    def train(resumes):
        accelerator, model = fresh_accelerator(cpu=False), copy.deepcopy(job.model)
        with oomguard.offload():
            model, optimizer = accelerator.prepare(model, job.optimizer(model.parameters()))
        guard = oomguard.AccelerateGuard(accelerator, model, optimizer)
        if resumes:
            accelerator.load_state(tmp_path)
        for _ in range(2):
            guard.backward(lambda batch: job.loss(model, batch), job.batch)
            guard.step()
            optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        return on_host(model)

    expected = job.train(4)[0]
    for resumes in (False, True):
        with card(size_of(job.model) / 3):
            weights = train(resumes)

    torch.testing.assert_close(weights, expected, **SAME)


class ForTrainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = jobs.full_training(layers=16).model

    def forward(self, inputs, labels):
        return {"loss": F.mse_loss(self.network(inputs), labels)}


def test_the_trainer_does_too(tmp_path):
    model, data = ForTrainer(), [{"inputs": x, "labels": y} for x, y in torch.randn(16, 2, 768).double()]
    options = {"per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 2, "use_cpu": False}

    def train(guarded, resume=None):
        with oomguard.offload() if guarded else nullcontext():
            trainer = trainers.trainer_for(model, data, tmp_path, **options)
        if guarded:
            oomguard.guard_trainer(trainer)
        trainer.train(resume)
        return on_host(trainer.model)

    expected = train(guarded=False)
    for resume in (None, str(tmp_path / "checkpoint-2")):
        with card(size_of(model) / 3):
            torch.testing.assert_close(train(True, resume), expected, **SAME)
