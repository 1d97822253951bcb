"""Run one batch, with its micro-batches and its retries, and protect the optimizer's step."""
