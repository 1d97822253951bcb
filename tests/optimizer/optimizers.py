"""Every optimizer in `torch.optim`, in each of the forms that it has."""

import inspect
from functools import partial

import pytest
from torch import optim

FORMS = {
    "default": {},
    "foreach": {"foreach": True},
    "loop": {"foreach": False},
    "fused": {"fused": True},
    "capturable": {"capturable": True},
    "capturable loop": {"capturable": True, "foreach": False},
}
# Settings that add operators to a step.
EXTRAS = {"weight_decay": 0.1, "momentum": 0.9, "centered": True, "amsgrad": True}
CLASSES = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
]


class Subclass(optim.AdamW):
    """Adds to AdamW, and leaves its step alone."""

    def describe(self):
        return f"AdamW at {self.defaults['lr']}"


def forms_of(kinds, forms=tuple(FORMS), extras=EXTRAS):
    """Parameters for a test, each a function from weights to an optimizer."""
    found = []
    for kind in sorted(kinds, key=lambda kind: kind.__name__):
        known = inspect.signature(kind).parameters.keys()
        settings = {name: value for name, value in extras.items() if name in known}
        for form in forms:
            if FORMS[form].keys() <= known:
                make = partial(kind, **settings, **FORMS[form])
                found.append(pytest.param(make, id=f"{kind.__name__} {form}"))
    return found
