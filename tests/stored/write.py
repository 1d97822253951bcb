"""Write a guard's state and each framework's last checkpoint with a released oomguard.

Those in `d486b32/` come from that commit's source, in the environment of `make test-oldest`, so that every
supported version of the frameworks can read them:

    PYTHONPATH=<a checkout of d486b32> .venv-oldest/bin/python tests/stored/write.py tests/stored/d486b32

Never write them again with a later commit. Give a later format a folder of its own.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from set_ups import DATA, FRAMEWORKS, SPLIT_AND_STOP, Run
from torch import nn
from torch.utils.data import DataLoader

import oomguard


def eventful_state():
    """That of a run which split BatchNorm, skipped a batch, and split its evaluation."""
    run = Run(".", room={0: 4, 1: 0, 2: 2})
    run.model = nn.Sequential(run.model, nn.BatchNorm1d(2).double())
    guard = oomguard.Guard(run.model, remedies=["split"], min_micro_batch_size=2, on_failure="skip", wait=0)
    first, second, third = DataLoader(DATA, 8)
    for batch in (first, second):
        guard.backward(run.loss, batch)
        run.batches += 1
    run.model.eval()
    guard.run(run.loss, third)
    run.model.train()
    run.batches = 0
    guard.backward(run.loss, first)
    return guard.state_dict()


def anonymous(entry):
    """Leave out the owner and the time, and two optional files of the Trainer's that are not portable."""
    if entry.name.endswith(("training_args.bin", "rng_state.pth")):
        return None
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_checkpoints(archive):
    for framework in FRAMEWORKS:
        try:
            getattr(Run(framework, {}, SPLIT_AND_STOP), framework)()
        except oomguard.OutOfRemedies as error:
            archive.add(error.checkpoint, f"{framework}/{Path(error.checkpoint).name}", filter=anonymous)
        else:
            sys.exit(f"The {framework} run did not stop.")


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(exist_ok=True)
    print(f"Writing with {oomguard.__file__} and torch {torch.__version__}.")
    (folder / "state.json").write_text(json.dumps(eventful_state(), indent=1) + "\n")
    # The RNG states take most of the room, and repeat, so one archive is far smaller than the files.
    with (
        tempfile.TemporaryDirectory() as scratch,
        tarfile.open(folder / "checkpoints.tar.xz", "w:xz") as archive,
    ):
        os.chdir(scratch)
        write_checkpoints(archive)
