"""A split step's time over that of hand-written accumulation at the same size. Target: at most 1.03."""

import oomguard
from benchmarks.models import accumulated_step, adamw, guarded_step, transformer
from benchmarks.timing import comparison, interleaved


def measure(quick):
    for parts in (2, 4):
        model, batch = transformer(rows=8 * parts)
        optimizer = adamw(model)
        guard = oomguard.Guard(model, optimizer, micro_batch_size=len(batch[0]) // parts)
        by_hand = accumulated_step(model, optimizer, batch, parts)
        pairs = interleaved(by_hand, guarded_step(guard, model, optimizer, batch), 1 if quick else 100)
        yield {"micro-batches": parts, **comparison(pairs)}
