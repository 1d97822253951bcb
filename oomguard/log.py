"""The `oomguard` logger, visible without any logging set-up."""

from __future__ import annotations

import logging
import sys

logger = logging.getLogger("oomguard")


class _StderrUnlessConfigured(logging.Handler):
    """Python's own last resort drops INFO lines, and a plain handler would print lines twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not logging.root.handlers:
            print(self.format(record), file=sys.stderr, flush=True)


logger.addHandler(_StderrUnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
