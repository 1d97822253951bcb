"""Reads the command line, and starts the script in a Python that attaches the guard."""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from oomguard import __version__
from oomguard.cli.check import NEEDS_COMMAND_FILE, RESULT_FILE
from oomguard.cli.rehearsal import CheckResult
from oomguard.options import Options, is_url

_POLL_SECONDS, _CLEAN_UP_SECONDS = 0.1, 2
_COMMANDS = {
    "run": "Run a script as it is, with a guard on each Trainer and paging for any other code.",
    "check": "Rehearse an OOM and each remedy on a script's first batch. Exits with 0 if it is protected.",
}
_FLAGS = {
    "enabled": ("true|false", "false runs the script without a guard"),
    "remedies": ("NAMES", "what the guard may do, such as split,checkpointing,chunking,offload"),
    "micro_batch_size": ("N", "never run more samples at once than this"),
    "min_micro_batch_size": ("N", "never split below this"),
    "grow": ("true|false", "return to larger micro-batches when they fit again"),
    "weighting": ("auto|samples|sum", "how the micro-batches' losses combine"),
    "blocks": ("NAMES", "class names or module paths of the blocks to checkpoint"),
    "batch_dim": ("DIM", "the samples' dimension, or JSON with one for each field"),
    "strict": ("auto|true|false|verified", "when to stop rather than change the result"),
    "wait": ("SECONDS", "how long to wait for memory that another process holds"),
    "host_limit": ("SIZE", "the CPU memory that the run may fill: auto, none, or such as 12GiB"),
    "on_failure": ("raise|skip", "what to do with a batch that cannot fit"),
    "checkpoint_dir": ("DIR", "where a stop's checkpoint goes; false writes none"),
}


def main() -> NoReturn:
    given = vars(_parser().parse_args())
    command, parser, script = given["command"], given["parser"], given["script"]
    script = script[1:] if script[:1] == ["--"] else script
    flags = {name: given[name] for name in _FLAGS if given[name] is not None}
    try:
        options = Options.parse(flags)
    except ValueError as error:
        parser.error(str(error))
    if not script:
        parser.error("name the script to run, or a module after -m.")
    if not given["is_module"] and not os.path.exists(script[0]):
        parser.error(f"there is no file {script[0]!r}. Give the script itself, or a module after -m.")
    if sys.flags.ignore_environment:
        parser.error("Python's -E and -I would keep the guard from reaching the script. Leave them out.")
    if options.checkpoint_dir and not is_url(options.checkpoint_dir):
        flags["checkpoint_dir"] = os.path.abspath(options.checkpoint_dir)  # The script may change folder.

    python = [sys.executable, *_interpreter_flags(), *["-m"] * given["is_module"], *script]
    if command == "check":
        sys.exit(_check(python, flags))
    os.execve(sys.executable, python, _environment(flags) if options.enabled else os.environ)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "oomguard", description="Survive running out of memory.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"oomguard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command, text in _COMMANDS.items():
        usage = f"oomguard {command} [OPTION ...] (SCRIPT | -m MODULE) [ARG ...]"
        own = commands.add_parser(command, help=text, description=text, usage=usage, allow_abbrev=False)
        own.set_defaults(parser=own)
        own.add_argument("script", nargs=argparse.REMAINDER, help="the script, and then its own arguments")
        own.add_argument(
            "-m", dest="is_module", action="store_true", help="run a module, as `python -m` does"
        )
        for name, (value, meaning) in _FLAGS.items():
            own.add_argument(f"--{name.replace('_', '-')}", metavar=value, help=meaning)
            if "_" in name:  # As the Trainer's users write their flags.
                own.add_argument(f"--{name}", help=argparse.SUPPRESS)
    return parser


def _interpreter_flags() -> list[str]:
    """Return the flags that this Python was started with, such as the -u that torchrun adds."""
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and flags[-1].startswith("-") and flags[-1].endswith("m"):  # It is "-m", or such as "-um".
        flags[-1] = flags[-1].removesuffix("m")
    return [flag for flag in flags if flag != "-"]


def _environment(flags: dict[str, Any], results: str | None = None) -> dict[str, str]:
    """`boot/sitecustomize.py` reads the request. A check's ranks write to the folder `results`."""
    path = [str(Path(__file__).with_name("boot")), *filter(None, [os.environ.get("PYTHONPATH")])]
    request = {"prefix": sys.prefix, "options": flags, "results": results}
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), "OOMGUARD_COMMAND": json.dumps(request)}


def _check(command: list[str], flags: dict[str, Any]) -> int:
    """Run the script as a child until it has rehearsed, print the result, and return the exit status.

    The script cannot end itself: its `finally` blocks and exit handlers would save the untrained model.
    """
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="oomguard-check-") as folder:
        script = subprocess.Popen(command, env=_environment(flags, folder))
        try:
            while script.poll() is None and not _read(folder).is_final:
                with suppress(subprocess.TimeoutExpired):
                    script.wait(_POLL_SECONDS)
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:
            status = script.poll()
            _end(script)
        result = _read(folder)
        result.needs_command = Path(folder, NEEDS_COMMAND_FILE).exists()
    if not result.is_final and status:
        result.dangers.append(f"the script ended with status {status} before its first training batch")
    elif not result.is_final and not result.tables:
        result.dangers.append("the script ended without a batch that a guard could rehearse")
    elif not result.is_final:
        result.unchecked.append("training, since the script has none")
    if os.environ.get("RANK", "0") == "0" or result.dangers:  # Each rank of a launcher has one.
        print(f"\n{result}", flush=True)
    return 1 if result.dangers else 0


def _read(folder: str) -> CheckResult:
    file = Path(folder, RESULT_FILE)
    return CheckResult(**json.loads(file.read_text())) if file.exists() else CheckResult()


def _end(script: subprocess.Popen[bytes]) -> None:
    """The script goes first, so that it cannot take the end of its workers for an error."""
    if script.poll() is None:
        descendants = psutil.Process(script.pid).children(recursive=True)
        script.kill()
        script.wait()
        for process in descendants:
            # This one removes the others' semaphores and shared memory, and then ends by itself.
            with suppress(psutil.NoSuchProcess):
                if "resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
        psutil.wait_procs(descendants, _CLEAN_UP_SECONDS)  # Or its warnings would follow the table.
