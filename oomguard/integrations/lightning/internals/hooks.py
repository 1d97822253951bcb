"""The private functions through which Lightning calls the hooks of a module and of its callbacks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from oomguard.integrations.lightning.internals.steps import module_of

# Gets a hook's name, the objects that it is called on, and its arguments.
Around = Callable[[str, Sequence[object], Sequence[Any]], AbstractContextManager[object]]

_OWNERS: dict[str, Callable[[Any], Sequence[object]]] = {
    "_call_callback_hooks": lambda trainer: trainer.callbacks,
    "_call_lightning_module_hook": lambda trainer: [trainer.lightning_module],
}
_LIGHTNINGS_OWN = ("lightning.", "pytorch_lightning.", "oomguard.")
_AVERAGERS = ("stochastic_weight_avg", "weight_averaging")  # These keep a second model.

# By the Trainer's id, each with the module that is patched for it.
_arounds: dict[int, tuple[Any, Around]] = {}
_lock = threading.Lock()


@contextmanager
def hooks_within(trainer: Any, around: Around) -> Iterator[None]:
    """All Trainers share those functions, so for any other one they do just what they did."""
    call = module_of(trainer, "trainer.call")
    with _lock:
        if not any(patched is call for patched, _ in _arounds.values()):
            vars(call).update(
                {name: partial(_call_hook, getattr(call, name), _OWNERS[name]) for name in _OWNERS}
            )
        _arounds[id(trainer)] = call, around
    try:
        yield
    finally:
        with _lock:
            _arounds.pop(id(trainer), None)
            if not any(patched is call for patched, _ in _arounds.values()):
                vars(call).update({name: getattr(call, name).args[0] for name in _OWNERS})


def may_allocate(hook: Any) -> bool:
    """False for Lightning's empty hooks, and for its progress bars and the like."""
    origin = getattr(hook, "__module__", None) or ""
    return callable(hook) and (not origin.startswith(_LIGHTNINGS_OWN) or origin.endswith(_AVERAGERS))


def _call_hook(
    original: Callable[..., Any], owners: Any, trainer: Any, name: str, *args: Any, **kwargs: Any
) -> Any:
    if (entry := _arounds.get(id(trainer))) is None:
        return original(trainer, name, *args, **kwargs)
    with entry[1](name, owners(trainer), args):
        return original(trainer, name, *args, **kwargs)
