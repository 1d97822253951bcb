"""Measure the host pool and every remedy on a GPU, and write one Markdown page. It downloads nothing."""

import argparse
import json
import logging
import platform
import subprocess
import sys
import time
import warnings
from pathlib import Path

from benchmarks.tables import markdown

SECTIONS = ["pool", "healthy", "split", "checkpointing", "chunking", "offload", "state", "paging", "bf16"]
SECTION_SECONDS, TOTAL_SECONDS = 100, 460
ROW = "row: "  # Starts each line of a section's process that is meant for the page.
LEGEND = """\
Written by `python -m benchmarks.gpu`. Each card is a memory fraction. **Error** is the distance of the
first two steps' update from that of a run with no limit, as a share of that update. The row "no limit"
gives it for a second such run, which shows how much the GPU's own kernels vary. **Speed** is samples a
second in the last steps, probes included, over those with no limit. "By hand" is the fastest of the
settings tried that fits."""


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--output", type=Path, default=Path("gpu.md"), help="the page; gpu.md by default")
    parser.add_argument("--small", action="store_true", help="rehearse on tiny models; times mean nothing")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.inside:
        return measure(*arguments.sections, arguments.small)
    deadline, parts, failures = time.monotonic() + TOTAL_SECONDS, [], 0
    for name in ["hardware", *(arguments.sections or SECTIONS)]:
        text, has_failed = section(name, arguments.small, min(deadline - time.monotonic(), SECTION_SECONDS))
        if name == "hardware" and has_failed:
            sys.exit(text)
        parts.append(text)
        failures += has_failed
        arguments.output.write_text("\n\n".join(parts) + "\n")
        print(text, end="\n\n", flush=True)
    sys.exit(bool(failures))


def section(name, small, seconds):
    """Each has a process of its own, since a CUDA error spoils all later work."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--inside", name, *["--small"] * small]
    began = time.monotonic()
    try:
        result = subprocess.run(command, capture_output=True, timeout=max(seconds, 1))
        output, log = result.stdout, result.stderr.decode()
        failure = result.returncode and (
            log.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        )
    except subprocess.TimeoutExpired as error:
        output, log, failure = error.stdout or b"", (error.stderr or b"").decode(), "out of time"
    print(f"{log}({name}: {time.monotonic() - began:.0f} s)", file=sys.stderr)
    items = [
        json.loads(line.removeprefix(ROW)) for line in output.decode().splitlines() if line.startswith(ROW)
    ]
    rows = [item for item in items if isinstance(item, dict)]
    parts = [] if name == "hardware" else [f"## {name}"]
    parts += [item for item in items if isinstance(item, str)]
    parts += [markdown(rows)] if rows else []
    parts += [f"**Failed:** `{failure.replace('`', '')[:300]}`"] if failure else []
    return "\n\n".join(parts), bool(failure)


def measure(name, small):
    """A section yields paragraphs, and the rows of one table."""
    import torch

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU. To rehearse: python -m tests.emucuda -m benchmarks.gpu --small")
    if name == "hardware":
        versions = f"torch {torch.__version__}, Python {platform.python_version()}"
        items = [f"# On {torch.cuda.get_device_name()}", f"{versions}. {LEGEND}"]
    elif name == "pool":
        from benchmarks.gpu.pool import measure

        items = measure(small)
    elif name in SECTIONS:
        from benchmarks.gpu.compare import measure

        items = measure(name, small)
    else:
        sys.exit(f"There is no section {name!r}. The sections are: {', '.join(SECTIONS)}.")
    for item in items:
        print(ROW + json.dumps(item), flush=True)


if __name__ == "__main__":
    main()
