"""Peak memory that the guard adds while nothing fails. Target: none without an accumulation window."""

import oomguard
from benchmarks.device import needed_by
from benchmarks.models import adamw, batch_norm_net, guarded_step, linear_stack, plain_step, transformer


def measure(quick):
    networks = {
        "transformer": transformer,
        "BatchNorm net": batch_norm_net,
        "wide layers, tiny batch": lambda: linear_stack(16, width=256, rows=4),
    }
    for name, build in networks.items():
        for window in (1, 4):
            yield {"network": name, "batches in a window": window, **_peaks(build, window, 2 if quick else 6)}


def _peaks(build, window, steps):
    """Whole runs, from before the model exists, so that whatever the guard keeps between steps counts."""

    def run(guarded):
        model, batch = build()
        optimizer = adamw(model)
        guard = oomguard.Guard(model, optimizer) if guarded else None
        for _ in range(steps):
            # A new batch each time, as from a loader, so that one that is kept too long shows.
            fresh = tuple(field.clone() for field in batch)
            if guard is None:
                plain_step(model, optimizer, fresh, window)()
            else:
                guarded_step(guard, model, optimizer, fresh, window)()

    unguarded, guarded = needed_by(lambda: run(False)), needed_by(lambda: run(True))
    gradients = sum(parameter.nbytes for parameter in build()[0].parameters())
    return {
        "unguarded peak, KiB": f"{unguarded / 1024:,.0f}",
        "added, KiB": f"{(guarded - unguarded) / 1024:,.1f}",
        "added, in copies of the gradients": f"{(guarded - unguarded) / gradients:.2f}",
    }
