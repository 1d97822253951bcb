"""What the guard costs. `docs/performance.md` has the method and the figures."""
