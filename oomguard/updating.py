"""Survive an OOM in the small operations around a step, such as logging a value or scaling a loss."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from oomguard.memory.recognise import is_oom


class RetryEachCall(TorchFunctionMode):
    """Repeats the one torch call that ran out of memory, so the code around it need not be repeatable.

    For calls that write nothing before they have allocated. `make_room` gets the error and the number of
    earlier failures of this call, and raises if there is no more to try.
    """

    def __init__(self, make_room: Callable[[Exception, int], None]) -> None:
        super().__init__()
        self._make_room = make_room

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for failures in itertools.count():
            try:
                return func(*args, **(kwargs or {}))
            except Exception as error:
                is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
                if is_collective or not is_oom(error):
                    raise
                self._make_room(error, failures)
