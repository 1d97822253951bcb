"""`oomguard.offload()`, which pages any code with no guard and no retry."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from oomguard import options
from oomguard.errors import OutOfRemedies, append_line
from oomguard.log import logger
from oomguard.memory.host.budget import host_budget
from oomguard.memory.recognise import figures
from oomguard.paging.card import bytes_moved, cards
from oomguard.paging.scope import current_pager, paging
from oomguard.units import format_bytes


@contextmanager
def offload(host_limit: int | str | None = None) -> Iterator[None]:
    """In this block, CUDA tensors that do not fit on their GPU lie in CPU memory, and the code runs on.

    They stay CUDA tensors, also after the block. Without a CUDA device it does nothing.

    Args:
        host_limit: The most CPU memory that this process may fill, such as "64GiB". By default, what the
            system's limits allow.
    """
    is_outermost, before = current_pager() is None, bytes_moved()
    host_budget.limit(block := _Block(), options.host_limit("host_limit", host_limit))
    try:
        with paging(at_once=True):
            yield
    except torch.OutOfMemoryError as error:
        if is_outermost and not isinstance(error, OutOfRemedies) and (reason := _why_not(error)):
            append_line(error, f"oomguard: {reason}")
        raise
    finally:
        host_budget.limit(block, None)
        for card in list(cards.values()) if is_outermost else ():
            card.bring_back_if_ample()
            card.tidy_up()
    if is_outermost and (moved := bytes_moved() - before):
        away = format_bytes(sum(card.pool.counts.in_use for card in cards.values()))
        logger.info(f"oomguard: paging has moved {format_bytes(moved)}, and {away} stays in CPU memory.")


class _Block:
    """Owns the limit of one `with` block."""


def _why_not(error: BaseException) -> str | None:
    if (card := cards.get(-1 if (index := figures(error).gpu) is None else index)) is None:
        return None
    obstacle = card.pool.obstacle()
    return f"paging could not help, because {obstacle}." if obstacle else card.pool.shortfall
