"""This module holds the private API of the launcher behind `ddp_spawn`, `ddp_fork` and `ddp_notebook`."""

from __future__ import annotations

from typing import Any


def has_workers(trainer: Any) -> bool:
    """Whether the Trainer runs copies of itself, and waits for them in the process that called it."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def add_to_results(trainer: Any, value: object) -> None:
    """Call this in a worker. The parent unpickles the first worker's `value` once all have ended well."""
    launcher = trainer.strategy.launcher
    results = launcher.get_extra_results
    launcher.get_extra_results = lambda trainer: results(trainer) | {"oomguard": value}
