"""Forward passes over the fewest possible, failed and probing ones included. Target: at most 1.10."""

import oomguard
from benchmarks.shortages import Run, shortages


def measure(quick):
    for name, shortage in shortages(steps=4 if quick else 300).items():
        run, fewest = Run(shortage), shortage.fewest_passes()
        with run.limited():
            guard = train_guarded(run)
        counts = {"OOMs": guard.stats.ooms, "passes": run.passes, "fewest": fewest}
        yield {"workload": name, **counts, "ratio": f"{run.passes / fewest:.3f}"}


def train_guarded(run):
    guard = oomguard.Guard(run.model, run.optimizer)
    for batch in run.loader():
        guard.backward(lambda part: run.model(**part), batch)
        guard.step()
        run.optimizer.zero_grad()
    return guard
