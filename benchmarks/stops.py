"""The time of a stop over that of `torch.save`, and of a resume over that of loading the same state."""

from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

import oomguard
from benchmarks.device import free
from benchmarks.models import adamw, guarded_step, linear_stack, plain_step
from benchmarks.timing import seconds


def measure(quick):
    for layers, width in [(1, 256), (2, 256)] if quick else [(4, 256), (200, 256), (16, 2048)]:
        times = [_stop_and_resume(layers, width) for _ in range(1 if quick else 3)]
        save, stop, load, resume = (median(column) for column in zip(*times, strict=True))
        yield {
            "layers": layers,
            "weights, MiB": f"{layers * width**2 * 4 / 2**20:.0f}",
            "`torch.save`, ms": f"{1000 * save:.0f}",
            "stop, ratio": f"{stop / save:.1f}",
            "load and step, ms": f"{1000 * load:.0f}",
            "resume, ratio": f"{resume / load:.1f}",
        }


def _stop_and_resume(layers, width):
    """A stop includes every attempt that fails before it, and a resume the first step after it."""
    model, batch = linear_stack(layers, width, rows=8)
    optimizer = adamw(model)

    def load(path):
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizers"][0])
        return saved

    def load_and_step():
        load(plain)
        plain_step(model, optimizer, batch)()

    def resume():
        guard = oomguard.Guard(model, optimizer, checkpoint_dir=folder)
        guard.load_state_dict(load(oomguard.last_checkpoint(folder))["guard"])
        guarded_step(guard, model, optimizer, batch)()

    with TemporaryDirectory() as folder, TemporaryDirectory() as other:
        # Paging would finish the run on a GPU.
        options = {"remedies": ["split", "checkpointing", "chunking"], "wait": 0}
        step = guarded_step(
            oomguard.Guard(model, optimizer, checkpoint_dir=folder, **options), model, optimizer, batch
        )
        step()
        plain, state = (
            Path(other, "plain.pt"),
            {"model": model.state_dict(), "optimizers": [optimizer.state_dict()]},
        )
        saving = seconds(lambda: torch.save(state, plain))
        with free(2**16):  # No weight's gradient fits.
            stopping = seconds(lambda: _run_into_stop(step))
        return saving, stopping, seconds(load_and_step), seconds(resume)


def _run_into_stop(step):
    try:
        step()
    except oomguard.OutOfRemedies as stop:
        if stop.checkpoint:
            return
    raise RuntimeError("The limit provoked no stop with a checkpoint.")
