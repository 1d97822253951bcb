"""What the guard costs. `benchmarks/README.md` has the method and the figures."""
