"""Recognise the types of libraries that may not be installed, without importing them."""

from __future__ import annotations

import sys


def is_instance(value: object, module: str, name: str) -> bool:
    """No value comes from a library that is not loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_metric(value: object) -> bool:
    return is_instance(value, "torchmetrics", "Metric")


def class_names(value: object) -> set[str]:
    """Those of its class and its bases. Each of Lightning's classes exists twice, once in each package."""
    return {base.__name__ for base in type(value).__mro__}
