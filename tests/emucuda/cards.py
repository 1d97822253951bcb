"""The file through which processes share their cards. `runtime/cards.h` reads and writes it."""

import os
import tempfile

VARIABLE = "EMULATED_CUDA_CARDS"
FILE_BYTES = 2**16  # This is more than eight cards need.


def create():
    """Make empty cards, and name them in the environment, where the runtime and child processes look.

    The file has no name, so nothing is left to clean up. Children reach it through this process.
    """
    with tempfile.TemporaryFile() as file:
        file.truncate(FILE_BYTES)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)  # The launcher replaces itself with the program.
    os.environ[VARIABLE] = f"/proc/{os.getpid()}/fd/{descriptor}"
