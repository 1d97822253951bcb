"""Runs a scenario with and without a guard, and compares all that a user can see of the two runs."""

from collections.abc import Mapping
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy
import torch
from torch.utils._pytree import tree_map
from torchmetrics import Metric

from oomguard import OutOfRemedies
from tests import tinydevice
from tests.scenarios import base
from tests.scenarios.frameworks import FRAMEWORKS

UNLIMITED = 2**40


class RunLogger:
    """One run, and what it showed. Its name keeps the guard from restoring it.

    Attributes:
        seen: Every value by its path, such as `("batch", 0, "state", "count")`. None holds device memory.
        remedies: Those of each batch that was completed.
        need: The most bytes that the run held, above those at its start.
    """

    def __init__(self, scenario, folder, options=None, room=UNLIMITED):
        self.scenario, self.folder, self.options, self.room = scenario, folder, options, room
        self.seen, self.remedies, self.rows = {}, [], 0
        self.guard = self.error = None
        self.limit = ExitStack()

    def on(self, framework):
        """Make the run. The error of a guarded one is kept in `error`."""
        failures = tinydevice.failures()
        with float64():
            try:
                with self.limit:
                    FRAMEWORKS[framework](self)
            except Exception as error:
                if self.guard is None:
                    raise
                self.error = error
            self.refusals = tinydevice.failures() - failures
            self.note("weights", self.model.state_dict())
            self.note("state", self.model.state())
            self.note("files", {path.name: read(path) for path in self.model.folder.iterdir()})
        return self

    # A framework's loop calls the rest.

    def build(self, kind=None):
        """Return the model, its optimizer and its batches. `kind` is a subclass of the scenario."""
        torch.manual_seed(0)
        (files := self.folder / "files").mkdir(parents=True)
        self.model = (kind or self.scenario)(files, self.options is not None).to(tinydevice.DEVICE)
        self.model.train(self.model.stage == "train")
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.25, momentum=0.5)
        self.model.configure(self.optimizer)
        batches = [self.model.batch(index) for index in range(self.model.batches)]
        return self.model, self.optimizer, tree_map(lambda field: field.to(tinydevice.DEVICE), batches)

    def protect(self, make_guard, *arguments):
        if self.options is not None:
            self.guard = make_guard(*arguments, **self.options)
        return self.guard

    def start(self):
        with torch.inference_mode(False):  # On CUDA, `free` begins with a backward pass.
            self.limit.enter_context(tinydevice.free(self.room))
        self.at_start = tinydevice.live()
        tinydevice.reset_peak()

    def end_batch(self, output, logged=None):
        self.need = tinydevice.peak() - self.at_start
        model = self.model
        model.after_batch(self.optimizer)
        metrics = {name: one for name, one in model.named_modules() if isinstance(one, Metric)}
        shown = {
            "returned": output,
            "logged": dict(logged or {}),
            "metrics": {name: one.compute() for name, one in metrics.items() if one.update_called},
            "state": model.state(),
            "lr": self.optimizer.param_groups[0]["lr"],
            "parameters": dict(model.named_parameters()),
        }
        self.note("batch", {len(self.remedies): shown})
        self.remedies.append(self.guard.stats.remedies if self.guard else ())

    def add_row(self, metrics, step):
        """The guard may add figures to a row. It may add rows only once it has something to tell."""
        metrics = {name: value for name, value in metrics.items() if not name.startswith("oomguard/")}
        if not metrics and self.guard and (self.guard.stats.ooms or "micro_batch_size" in self.options):
            return
        self.note("row", {self.rows: {"step": step, **metrics}})
        self.rows += 1

    def note(self, name, value):
        self.seen.update(flattened((name,), value))


@contextmanager
def float64():
    """Lightning's logs and torchmetrics' states take the default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def read(path):
    return torch.load(path, weights_only=True) if path.suffix == ".pt" else path.read_text().splitlines()


def flattened(path, value):
    if isinstance(value, SimpleNamespace):
        value = vars(value)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flattened((*path, key), item)
    elif torch.is_tensor(value):
        value = value.detach().cpu()
        yield path, (value.float() if value.dtype == torch.bfloat16 else value).numpy().copy()
    else:
        yield path, value


def is_close(value, other, tolerance):
    if type(value) is not type(other):
        return False
    value, other = numpy.asarray(value), numpy.asarray(other)
    if (value.dtype, value.shape) != (other.dtype, other.shape):
        return False
    if value.dtype.kind != "f":
        return numpy.array_equal(value, other)
    return numpy.allclose(value, other, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same(seen, expected, tolerance):
    def shown(values, path):
        return " ".join(repr(values[path]).split())[:60] if path in values else "nothing"

    differing = [
        f"{'/'.join(map(str, path))}: {shown(seen, path)} for {shown(expected, path)}"
        for path in expected | seen
        if path not in seen or path not in expected or not is_close(seen[path], expected[path], tolerance)
    ]
    assert not differing, f"{len(differing)} values differ:\n" + "\n".join(differing[:12])


def only(values, is_wanted):
    return {path: value for path, value in values.items() if is_wanted(path)}


def run_both(scenario, framework, folder):
    """Return the guarded run under the scenario's fault, and the unguarded run without a limit."""
    plain = RunLogger(scenario, folder / "plain").on(framework)
    match scenario.fault:
        case base.Room(share):
            room = int(share * plain.need)
        case base.Spare(size):
            room = plain.need + size
        case _:
            room = UNLIMITED
    options = {"wait": 0} | dict(scenario.options)
    run = RunLogger(scenario, folder / "guarded", options, room).on(framework)
    if run.error and not isinstance(run.error, OutOfRemedies) and type(scenario.right) is not base.Refused:
        raise run.error
    match scenario.fault:
        case base.Room():
            assert run.refusals and run.guard.stats.ooms, "No OOM fired."
        case base.Raised():
            assert run.guard.stats.ooms, "No OOM fired."
        case None:
            assert not run.guard.stats.ooms
    return run, plain


def assert_finished(run, verdict, codes=(), split=None):
    if run.error:
        raise run.error
    stats = run.guard.stats
    assert (stats.verdict, set(stats.caveat_codes)) == (verdict, set(codes)), stats.caveats
    assert split is None or any("split" in one for one in run.remedies) == split, run.remedies


def assert_equal(run, plain, split=None, left_out=(), injecting=()):
    """`left_out` names the logged values that must be missing, and `injecting` the state that is left."""
    if run.error:
        raise run.error
    logged = {name + ending for name in left_out for ending in ("", "_step", "_epoch")}
    seen = only(run.seen, set(injecting).isdisjoint)
    assert_same(seen, only(plain.seen, logged.union(injecting).isdisjoint), run.scenario.tolerance)
    codes = ["value_left_out"] * bool(left_out) + ["injection_state_left"] * bool(injecting)
    assert_finished(run, "unchecked" if injecting else "exact", codes, split)


def assert_stopped(run, plain, injecting=()):
    """The completed batches are right, and no line of a file is wrong or there twice."""
    assert isinstance(run.error, OutOfRemedies), f"The run did not stop: {run.guard.stats}"

    def is_done(path):
        if path[0] == "batch":
            return path[1] < len(run.remedies) and set(injecting).isdisjoint(path)
        return path[0] == "files" and path in run.seen

    assert_same(only(run.seen, is_done), only(plain.seen, is_done), run.scenario.tolerance)


def assert_right(scenario, framework, folder):
    run, plain = run_both(scenario, framework, folder)
    match scenario.right:
        case base.Equal(split):
            assert_equal(run, plain, split)
        case base.EqualOrStops():
            (assert_stopped if run.error else assert_equal)(run, plain)
        case base.Stops(naming):
            assert_stopped(run, plain)
            assert all(option in str(run.error) for option in naming), run.error
        case base.LeftOut(name):
            assert_equal(run, plain, split=True, left_out=[name] if framework == "lightning" else [])
        case base.InjectionLeft(name):
            assert_equal(run, plain, injecting=[name])
            assert run.model.state()[name] != plain.model.state()[name], "It should hold the failed calls."
        case base.Accepted(code):
            assert_finished(run, "inexact", [code], split=True)
        case base.Refused(word):
            assert word in str(run.error), run.error or run.guard.stats
        case unknown:
            raise TypeError(f"{unknown!r} is no right result.")
