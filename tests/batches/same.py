import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
import torch

from oomguard import Guard


def assert_same(actual, expected):
    """Equal values in equal containers of the same types."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, tuple | list):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    elif dataclasses.is_dataclass(expected) or isinstance(expected, SimpleNamespace):
        fields = vars if hasattr(expected, "__dict__") else dataclasses.asdict
        assert_same(fields(actual), fields(expected))
    else:
        assert actual == expected


def run_split(step, batch, size, **options):
    """The step's output on this batch in micro-batches, and the guard's figures."""
    guard = Guard(torch.nn.Identity(), micro_batch_size=size, **options)
    return guard.run(step, batch), guard.stats
