"""This module sets up the `oomguard` logger, whose lines show even if logging is not configured."""

from __future__ import annotations

import logging
import sys

logger = logging.getLogger("oomguard")


class _StderrUnlessConfigured(logging.Handler):
    """This handler prints if no other would. Python's `lastResort` does too, but drops INFO lines."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not logging.root.handlers:
            print(self.format(record), file=sys.stderr, flush=True)


logger.addHandler(_StderrUnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
