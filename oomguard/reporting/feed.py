"""The figures that the guard sends to a framework's loggers."""

from __future__ import annotations

from oomguard.reporting.journal import Stats

# Besides each change, a loop's loggers get the figures at this interval, so that their curves go on.
REPEATED_EVERY = 50


def figures(stats: Stats) -> dict[str, int]:
    named = {"oomguard/ooms": stats.ooms, "oomguard/micro_batch_size": stats.micro_batch_size}
    return {name: value for name, value in named.items() if value is not None}


class Feed:
    """Keeps a logger from getting the same figures at every step."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._sent: dict[str, int] = {}

    def news(self, repeat: bool) -> dict[str, int] | None:
        """The figures, if they have changed or are to be repeated."""
        before, self._sent = self._sent, figures(self._stats)
        return dict(self._sent) if repeat or self._sent != before else None
