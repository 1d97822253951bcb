"""Every use of Accelerate's private API is here. `tests/integrations/test_accelerate.py` pins it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from accelerate import data_loader
from accelerate.state import PartialState

from oomguard.patching import patched


def prepared_loaders(accelerator: Any) -> list[Any]:
    return list(accelerator._dataloaders)


def calling_loader() -> Any:
    """Return the prepared loader in whose `__iter__` this runs. `active_dataloader` is only the newest."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is not vars(data_loader):
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("self")


def without_loaders(accelerator: Any) -> AbstractContextManager[None]:
    """Have `save_state` and `load_state` leave the loaders out."""
    return patched(accelerator, "_dataloaders", [])


@contextmanager
def as_main_process(accelerator: Any) -> Iterator[None]:
    """Have this rank write what only the main process would."""
    with ExitStack() as stack:
        for state in (PartialState(), accelerator.state):  # All objects of each class share their attributes.
            stack.enter_context(patched(state, "process_index", 0))
            stack.enter_context(patched(state, "local_process_index", 0))
        yield


def drops_last(loader: Any) -> bool:
    return bool(loader._drop_last)


def registered_objects(accelerator: Any) -> list[Any]:
    return list(accelerator._custom_objects)


def prepared_models(accelerator: Any) -> list[Any]:
    return list(accelerator._models)


def prepared_optimizers(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


def prepared_schedulers(accelerator: Any) -> list[Any]:
    return list(accelerator._schedulers)


def allow_step(scheduler: Any) -> None:
    """torch warns of a scheduler's first step unless its optimizer has stepped in this process."""
    getattr(scheduler, "scheduler", scheduler).optimizer._opt_called = True
