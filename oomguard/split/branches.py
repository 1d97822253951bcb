"""Record which way each `if` in the user's code goes during one call of the step.

A check vouches only for the code that it has run. A step may mix its samples on some batches, change with the
epoch, or branch on a value of its whole batch, and nothing but its branches need show that.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from oomguard.introspection.objects import is_users
from oomguard.introspection.recompiles import never_compiled

Turn = tuple[CodeType, int, int]  # The offsets of a conditional jump, and of what ran next.
# Below these, the code is not the same in a check: it is compiled, or it is the guard's own.
_OPAQUE = frozenset(("compile_wrapper", "__torch_dispatch__"))


class Branches:
    """A context manager that traces this thread. It gives way to a debugger, and then records nothing.

    Attributes:
        functions: The user's functions that have run.
    """

    def __init__(self) -> None:
        self.functions: set[CodeType] = set()
        self.taken: set[Turn] = set()
        self._is_paused = False

    def __enter__(self) -> None:
        self._is_tracing = sys.gettrace() is None
        if self._is_tracing:
            sys._getframe().f_trace_opcodes = True  # Python 3.12 traces none unless this comes first.
            sys.settrace(self._on_call)

    def __exit__(self, *_: object) -> None:
        if self._is_tracing and sys.gettrace() == self._on_call:  # Or the step has started a debugger.
            sys.settrace(None)

    @never_compiled
    def _on_call(self, frame: FrameType, *_: object) -> Callable[..., Any] | None:
        if self._is_paused:
            return None
        code = frame.f_code
        if code.co_name in _OPAQUE:
            self._is_paused, frame.f_trace_lines = True, False
            return self._until_return
        # Dataclasses and named tuples have methods that were made from a string, as `python -c` runs one.
        is_generated = code.co_filename == "<string>" and frame.f_globals.get("__name__") != "__main__"
        if is_generated or not is_users(code.co_filename):
            return None
        self.functions.add(code)
        if not (jumps := _jumps_in(code)):
            return None
        taken, last = self.taken, -1

        def on_opcode(frame: FrameType, *_: object) -> None:
            """Returning None leaves it in place."""
            nonlocal last
            if last in jumps:
                taken.add((code, last, frame.f_lasti))
            last = frame.f_lasti

        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = on_opcode, False, True  # In this order.
        return on_opcode

    vars(_on_call)["skips_operators"] = True  # The observers of operators may switch it off meanwhile.

    @never_compiled
    def _until_return(self, frame: FrameType, event: str, _: object) -> None:
        self._is_paused = event != "return"


def in_any(calls: Iterable[frozenset[Turn]]) -> frozenset[Turn]:
    return frozenset().union(*calls)


def in_only_some(calls: Sequence[frozenset[Turn]]) -> frozenset[Turn]:
    return in_any(calls).difference(frozenset.intersection(*calls))


def place_of(branch: Turn) -> str:
    code, offset, _ = branch
    line = next(line for start, stop, line in code.co_lines() if start <= offset < stop)
    return f"{code.co_filename}:{line}"


@lru_cache(maxsize=4096)
def _jumps_in(code: CodeType) -> frozenset[int]:
    """The offsets of its conditional jumps. A long one is traced at its prefix."""
    instructions = list(dis.get_instructions(code))
    jumps = {one.offset for one in instructions if "JUMP" in one.opname and "_IF_" in one.opname}
    prefixes = {one.offset for one in instructions if one.opname == "EXTENDED_ARG"}
    return frozenset(jumps | (prefixes & {offset - 2 for offset in jumps}))
