"""A label says which run wrote a checkpoint, when, and how far that run had come.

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

LINEAGE_KEY, LABEL_KEY = "oomguard_run", "oomguard_label"
_LABEL = re.compile(rb"oomguard label (\{[^{}]*\})")
_SAMPLED_VALUES = 4


def _new_name() -> str:
    return secrets.token_hex(4)  # Jobs with the same seed must differ, and no generator may move.


@dataclass(frozen=True)
class Label:
    """This describes one checkpoint."""

    run: str
    name: str
    after: str | None  # The name of the run's last stop before this checkpoint.
    progress: str
    time: float
    is_from_a_stop: bool = True
    is_resumable: bool = True  # A framework may save a state that is half updated, as after an error.

    def entry(self) -> dict[str, str]:
        """Return what to add to the dictionary that is saved."""
        return {LABEL_KEY: f"oomguard label {json.dumps(asdict(self))}"}


@dataclass
class Lineage:
    """This names a run and its latest stop. A resumed run takes over both."""

    run: str = field(default_factory=_new_name)
    latest: str | None = None
    time: float = 0.0  # Of its latest checkpoint. The next machine's clock may be behind.

    def entry(self) -> dict[str, Any]:
        return {LINEAGE_KEY: asdict(self)}

    def load(self, saved: Mapping[str, Any]) -> None:
        if stored := saved.get(LINEAGE_KEY):
            self.run, self.latest, self.time = stored["run"], stored["latest"], stored.get("time", 0.0)

    def next_label(self, tick: object, model: nn.Module, is_from_a_stop: bool) -> Label:
        """The progress includes a sample of the weights, which may change while no counter does."""
        dense = (one for one in model.parameters() if not nn.parameter.is_lazy(one) and is_dense(one))
        values = [_sample(one) for one in dense if one.requires_grad and not one.is_meta]
        progress = hashlib.sha256(repr((tick, values)).encode()).hexdigest()[:16]
        self.time = max(time.time(), self.time + 0.001)
        return Label(self.run, _new_name(), self.latest, progress, self.time, is_from_a_stop)


def pickle_in(file: IO[bytes]) -> bytes:
    """All but the tensors of a file from `torch.save`. Raises `BadZipFile` unless the file is whole."""
    with zipfile.ZipFile(file) as archive:
        return b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))


def label_in(pickled: bytes) -> Label | None:
    if (found := _LABEL.search(pickled)) is None:
        return None
    stored = json.loads(found[1])
    return Label(**{one.name: stored[one.name] for one in fields(Label) if one.name in stored})


def _sample(parameter: nn.Parameter) -> list[Any]:
    """Read one value at a time, since gathering several would take memory on the device."""
    return [value.item() for value in sampled(parameter, _SAMPLED_VALUES)]
