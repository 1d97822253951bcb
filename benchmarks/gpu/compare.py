"""Trains one case with no limit, then on its small card: with the guard, by hand, and with the finders."""

import copy
import gc
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial

import torch

import oomguard
from benchmarks import timing
from benchmarks.gpu import cases
from benchmarks.gpu.cases import plain, trained
from oomguard.testing import memory_limit

GIB = 2**30
COMPARED_AFTER, TIMED = 2, 5


def measure(name, small):
    torch.manual_seed(0)
    if name == "healthy":
        yield from _healthy(small)
        return
    case = getattr(cases, name)(small)
    start = _weights(case.model)
    train = partial(_train, case, start)
    train(plain, steps=1)  # The libraries start, and take their workspaces.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    expected, seconds = train(plain)
    need = torch.cuda.max_memory_allocated() - before
    size = int(case.card(need, sum(one.nbytes for one in case.model.parameters())))
    yield f"{case.text} It needs {need / GIB:.1f} GiB, and the card has {size / GIB:.1f}."

    def row(method, result):
        if result is None:
            return {"method": method, "error": "dies", "ms a batch": "", "speed": ""}
        error = float((result[0] - expected).norm() / expected.norm())
        cells = f"{error:.0e}" if error else "0", f"{1000 * result[1]:.0f}", f"{seconds / result[1]:.2f}"
        return dict(zip(("method", "error", "ms a batch", "speed"), (method, *cells), strict=True))

    yield row("no limit", train(plain))
    guards = []
    result = train(partial(_guarded, guards), size, case.steps)
    stats = guards[0].stats
    print(guards[0].report(), file=sys.stderr, flush=True)
    yield row(f"oomguard: {', '.join(stats.remedies)}; {stats.verdict}" if result else "oomguard", result)
    guards.clear()
    fitting = {cure: result for cure, make in case.cures.items() if (result := train(make, size))}
    best = min(fitting, key=lambda cure: fitting[cure][1], default="every setting")
    yield row(f"by hand: {best}", fitting.get(best))
    finders = {"Accelerate's finder": _accelerate, "Lightning's `Tuner`": _tuner} if case.has_finders else {}
    for finder, find in finders.items():
        with memory_limit(size):
            rows = find(case)
        yield row(f"{finder}: batches of {rows}", train(partial(_in_smaller_batches, rows), size))


def _healthy(small):
    yield "A step with the guard over one without, while nothing fails. The two run in turns."
    for case in (cases.split(small), cases.checkpointing(small)):
        steps = plain(case, copy.deepcopy(case.model)), _guarded([], case, copy.deepcopy(case.model))
        for rows in (len(case.batch[0]) // share for share in (2, 8)):
            batch = [field[:rows] for field in case.batch]
            pairs = timing.interleaved(*(partial(step, batch) for step in steps), rounds=3 if small else 30)
            yield {"model": type(case.model).__name__, "samples": rows} | timing.comparison(pairs)


def _weights(model):
    return torch.cat([one.detach().cpu().float().flatten()[::7] for one in trained(model)])


def _train(case, start, make, size=None, steps=COMPARED_AFTER + TIMED):
    """Returns a sample of the first steps' update, and the seconds of a step. None after an OOM."""
    gc.collect()
    model, update, began = _copy_of(case.model), None, 0
    try:
        with nullcontext() if size is None else memory_limit(size):
            step = make(case, model)
            for index in range(steps):
                update = _weights(model) - start if index == COMPARED_AFTER else update
                if index == steps - TIMED:
                    torch.cuda.synchronize()
                    began = time.perf_counter()
                step(case.batch)
            torch.cuda.synchronize()
    except torch.OutOfMemoryError:
        return None
    return update, (time.perf_counter() - began) / TIMED


def _copy_of(model):
    """The copy shares the weights on the host, which no step changes: each works on the card's."""
    return copy.deepcopy(
        model, {id(one): torch.nn.Parameter(one.data, one.requires_grad) for one in model.parameters()}
    )


def _guarded(guards, case, model):
    with oomguard.offload():
        optimizer = case.optimizer(trained(model.cuda()))
    guards.append(guard := oomguard.Guard(model, optimizer, wait=0, **case.options))

    def step(batch):
        guard.backward(lambda part: case.loss(model, part), batch)
        guard.step()
        optimizer.zero_grad()

    return step


def _in_smaller_batches(rows, case, model):
    """What training is with a batch size that a finder has chosen: the same samples, in more steps."""
    step = plain(case, model)
    return lambda batch: [step(part) for part in zip(*(field.split(rows) for field in batch), strict=True)]


def _accelerate(case):
    from accelerate import find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=len(case.batch[0]))
    def train(rows):
        _in_smaller_batches(rows, case, _copy_of(case.model))(case.batch)
        return rows

    return train()


def _tuner(case):
    import lightning as L
    from lightning.pytorch.tuner import Tuner

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.batch_size = copy.deepcopy(case.model), 2

        def train_dataloader(self):
            batch = [field[: self.batch_size] for field in case.batch]
            return torch.utils.data.DataLoader(range(1024), self.batch_size, collate_fn=lambda _: batch)

        def training_step(self, batch):
            return case.loss(self.model, batch)

        def configure_optimizers(self):
            return case.optimizer(trained(self))

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(accelerator="cuda", devices=1, max_epochs=1, default_root_dir=folder, **quiet)
        return Tuner(trainer).scale_batch_size(
            Module(), mode="binsearch", steps_per_trial=1, max_val=len(case.batch[0])
        )
