"""Start Python under the emulator."""

import os
import re
import sys

from tests.emucuda import build, cards

USAGE = """\
usage: python -m tests.emucuda [--memory SIZE] [--devices N] (script | -m module | -c code) [arguments]
SIZE is like 512MiB, and N is 1 to 8."""
UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def parse(arguments):
    """The bytes of each card, the number of cards, and the arguments that are left for Python."""
    options = {"--memory": "8GiB", "--devices": "1"}
    while len(arguments) > 1 and arguments[0] in options:
        name, value, *arguments = arguments
        options[name] = value
    size = re.fullmatch(r"([1-9]\d*)(|[KMG]iB)", options["--memory"])
    if not arguments or not size or not re.fullmatch("[1-8]", options["--devices"]):
        sys.exit(USAGE)
    return int(size[1]) * UNITS[size[2]], int(options["--devices"]), arguments


def prepend(variable, path):
    os.environ[variable] = os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


def main():
    total_bytes, devices, arguments = parse(sys.argv[1:])
    if not build.has_requirements():
        sys.exit("emucuda needs torch for CUDA 13, and nvidia-cuda-crt. See tests/emucuda/README.md.")
    runtime, operators = build.runtime(), build.operators()

    cards.create()
    os.environ["EMULATED_CUDA_TOTAL"] = str(total_bytes)
    os.environ["EMULATED_CUDA_DEVICES"] = str(devices)
    os.environ["EMULATED_CUDA_OPERATORS"] = str(operators)
    # Torch would run some operators as Triton kernels, which cannot be emulated.
    os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"
    # Torch would store the empty kernels from this NVRTC where a real GPU finds them.
    os.environ["USE_PYTORCH_KERNEL_CACHE"] = "0"
    prepend("LD_PRELOAD", runtime)
    prepend("LD_LIBRARY_PATH", runtime.parent)
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main()
