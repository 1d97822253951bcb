"""Write a guard's state and each framework's last checkpoint with a released oomguard.

Each folder comes from the source of the commit that names it, in the environment of `make test-oldest`, so
that every supported version of the frameworks can read it:

    PYTHONPATH=<a checkout of 5703e21> .venv-oldest/bin/python tests/stored/write.py tests/stored/5703e21

`d486b32/` has only the stops inside a window. Never write a folder again with a later commit. Give a later
format a folder of its own.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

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


def room_for_updates(count):
    """SGD runs out of memory after this many updates, before it has changed anything."""
    module = sys.modules[torch.optim.SGD.__module__]
    update, updates = module.sgd, iter(range(count))

    def failing(*args, **kwargs):
        if next(updates, None) is None:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        update(*args, **kwargs)

    return mock.patch.object(module, "sgd", failing)


def write_stop(archive, framework, folder, room):
    try:
        getattr(Run(folder, {}, room), framework)()
    except oomguard.OutOfRemedies as error:
        archive.add(error.checkpoint, f"{folder}/{Path(error.checkpoint).name}", filter=anonymous)
    else:
        sys.exit(f"The {folder} run did not stop.")


def write_checkpoints(archive):
    """Each framework stops once inside a window, and once in the optimizer step that ends it."""
    for framework in FRAMEWORKS:
        write_stop(archive, framework, framework, SPLIT_AND_STOP)
        with room_for_updates(4):
            write_stop(archive, framework, f"{framework}-pending", {1: 2})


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
