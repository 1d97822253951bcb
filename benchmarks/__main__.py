"""Measure what the guard costs, and print Markdown tables."""

import argparse
import importlib
import logging
import os
import platform
import sys
import time
import warnings

import torch

from benchmarks.device import DEVICE
from benchmarks.tables import markdown
from tests import emucuda

SECTIONS = [
    "healthy",
    "optimizers",
    "ddp",
    "split",
    "recovery",
    "evaluation",
    "stops",
    "own_time",
    "scaling",
    "memory",
    "passes",
    "peers",
]
EMULATED_SECTIONS = ["waits", "traffic"]  # Only the emulator counts these, and its times mean nothing.


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="run each briefly; the figures mean nothing")
    arguments = parser.parse_args()
    sections = EMULATED_SECTIONS if emucuda.active() else SECTIONS
    if unknown := sorted(set(arguments.sections) - set(sections)):
        parser.error(
            f"there is no section {unknown[0]!r} here. The sections are: {', '.join(SECTIONS)}; and under "
            f"`python -m tests.emucuda`, only {', '.join(EMULATED_SECTIONS)}."
        )
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)  # Steadier than several.
    print(f"{hardware()}; torch {torch.__version__}, Python {platform.python_version()}.")
    for name in arguments.sections or sections:
        started = time.perf_counter()
        torch.manual_seed(0)
        section = importlib.import_module(f"benchmarks.{name}")
        print(f"\n## {name}\n\n{section.__doc__.splitlines()[0]}\n", flush=True)
        print(markdown(list(section.measure(arguments.quick))), flush=True)
        print(f"({time.perf_counter() - started:.0f} s)", file=sys.stderr)


def hardware():
    cpu = f"{platform.machine()} CPU with {os.cpu_count()} cores, one thread"
    return f"{torch.cuda.get_device_name()}; {cpu}" if DEVICE.type == "cuda" else cpu


if __name__ == "__main__":
    main()
