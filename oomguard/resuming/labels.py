"""A label says which run left a last checkpoint, when, and how far that run had come.

It is a line of text inside the checkpoint, so it goes wherever that is copied, and it is read without
unpickling anything.
"""

from __future__ import annotations

import hashlib
import json
import re
import secrets
import time
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import IO, Any

from torch import nn

from oomguard.introspection.tensors import is_dense, sampled

# Every checkpoint, ordinary ones too, has its `Lineage` under the first key. A last one also has the second.
LINEAGE_KEY, LABEL_KEY = "oomguard_run", "oomguard_label"
UNNAMED = "unnamed"  # The run of anything that was stored before runs had names.
_LABEL = re.compile(rb"oomguard label (\{[^{}]*\})")
_SAMPLED_VALUES = 4


def _new_name() -> str:
    return secrets.token_hex(4)  # Jobs with the same seed must differ, and no generator may move.


@dataclass(frozen=True)
class Label:
    """This describes one last checkpoint."""

    run: str
    name: str = ""
    after: str | None = None  # The name of the run's last checkpoint before this one.
    progress: str = ""
    time: float = 0.0

    def entry(self) -> dict[str, str]:
        """Return what to add to the dictionary that is saved."""
        return {LABEL_KEY: f"oomguard label {json.dumps(asdict(self))}"}


@dataclass
class Lineage:
    """This names a run and its latest last checkpoint. A resumed run takes over both."""

    run: str = field(default_factory=_new_name)
    latest: str | None = None

    def entry(self) -> dict[str, Any]:
        return {LINEAGE_KEY: asdict(self)}

    def load(self, saved: Mapping[str, Any]) -> None:
        stored = saved.get(LINEAGE_KEY, {})
        self.run, self.latest = stored.get("run", UNNAMED), stored.get("latest")

    def next_label(self, counters: object, model: nn.Module) -> Label:
        """The progress includes a sample of the weights, which may change while no counter does."""
        dense = (one for one in model.parameters() if not nn.parameter.is_lazy(one) and is_dense(one))
        values = [_sample(one) for one in dense if one.requires_grad and not one.is_meta]
        progress = hashlib.sha256(repr((counters, values)).encode()).hexdigest()[:16]
        return Label(self.run, _new_name(), self.latest, progress, time.time())


def read_label(file: IO[bytes]) -> Label | None:
    """Read the label in a file from `torch.save`, which raises `BadZipFile` unless the file is whole.

    Returns None for an ordinary checkpoint of a named run.
    """
    with zipfile.ZipFile(file) as archive:
        pickled = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    if found := _LABEL.search(pickled):
        stored = json.loads(found[1])
        return Label(**{one.name: stored[one.name] for one in fields(Label)})
    return None if LINEAGE_KEY.encode() in pickled else Label(UNNAMED)


def _sample(parameter: nn.Parameter) -> list[Any]:
    """Read one value at a time, since gathering several would take memory on the device."""
    return [value.item() for value in sampled(parameter, _SAMPLED_VALUES)]
