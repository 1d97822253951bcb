"""The private functions through which Lightning calls the hooks of a module and of its callbacks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from oomguard.integrations.lightning.internals.steps import module_of
from oomguard.introspection.objects import class_names
from oomguard.memory.sizes import locals_of
from oomguard.patching import patched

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


class RunningHook(NamedTuple):
    """A hook that Lightning is calling on a callback or on the module."""

    name: str
    args: Sequence[Any]
    reached: Sequence[Any]  # Those on which it has been called so far. The last has not returned.


def running_hook(trainer: Any, frames: Iterable[FrameType]) -> RunningHook | None:
    """Find the first such call among these frames. That costs a healthy batch nothing."""
    call = vars(module_of(trainer, "trainer.call"))
    for frame in frames:
        if frame.f_globals is call and frame.f_code.co_name in _OWNERS:
            known = locals_of(frame)
            if known["trainer"] is trainer and (name := known["hook_name"]).startswith("on_"):
                owners, owner = owners_of(trainer, name), known.get("callback", trainer.lightning_module)
                last = next(index for index, one in enumerate(owners) if one is owner)
                return RunningHook(name, known["args"], owners[: last + 1])
    return None


def owners_of(trainer: Any, hook: str) -> list[Any]:
    """The callbacks and the module, in the order in which Lightning calls this hook on them."""
    late = [one for one in trainer.callbacks if hook == "on_train_epoch_end" and monitors(one)]
    return [*(one for one in trainer.callbacks if one not in late), trainer.lightning_module, *late]


def monitors(owner: object) -> bool:
    return not class_names(owner).isdisjoint({"Checkpoint", "EarlyStopping"})


def key_of(owner: Any) -> str:
    """The same in every start of a job."""
    return "module" if isinstance(owner, nn.Module) else str(owner.state_key)


@contextmanager
def muted(trainer: Any, hook: str, keys: Collection[str]) -> Iterator[None]:
    """Leave the hook out for these owners, and for a progress bar, which has not seen the stage begin."""
    with ExitStack() as stack:
        for owner in owners_of(trainer, hook):
            if key_of(owner) in keys or "ProgressBar" in class_names(owner):
                stack.enter_context(patched(owner, hook, lambda *_, **__: None))
        yield


def call_hook(trainer: Any, hook: str, *args: Any) -> None:
    for function in _OWNERS:
        getattr(module_of(trainer, "trainer.call"), function)(trainer, hook, *args)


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
