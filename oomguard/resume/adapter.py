"""What a framework tells the `Keeper`: where the run is, and how to save it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from oomguard.distributed.control_group import ControlGroup
from oomguard.reporting.journal import Journal
from oomguard.resume.labels import Label
from oomguard.resume.points import Position
from oomguard.resume.publishing import Written


class Adapter(ABC):
    """Each framework has one. It calls its keeper's `note` at each place from which it can resume.

    Attributes:
        trains: Whether this run trains, so that all ranks come to the same batch boundaries.
        journal: The guard's. `HostMemoryGuard` has none.
    """

    trains: bool
    journal: Journal | None = None

    @abstractmethod
    def model(self) -> nn.Module:
        """With its DDP wrapper, if it has one."""

    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]: ...

    @abstractmethod
    def step_number(self) -> int:
        """The number by which messages name the current step."""

    @abstractmethod
    def directory(self) -> str:
        """Where a stop's checkpoint goes if no option says. Raises `CannotRecover` if none is wanted."""

    @abstractmethod
    def write(self, directory: str, label: Label, record: dict[str, Any], group: ControlGroup) -> Written:
        """Write the framework's checkpoint, with the record, the label's entry and the lineage's."""

    def has_work_to_keep(self) -> bool:
        return self.trains

    def prepare_to_write(self) -> None:  # noqa: B027
        """Undo what must not be in a stop's checkpoint, or raise `CannotRecover`."""

    def position(self) -> Position | None:
        """Where a run that stops is, if that is a place between two batches that is not noted yet."""
        return None

    def owners(self) -> Mapping[str, object]:
        """The user's objects, besides the model, whose counters and metrics belong to the run."""
        return {}

    def loaders(self) -> Sequence[Any]:
        """The loaders whose prefetching a diagnosis should describe."""
        return ()

    def bytes_to_save(self) -> int:
        """The host memory that `write` takes. `torch.save` copies one tensor at a time."""
        parameters = [one for one in self.model().parameters() if not nn.parameter.is_lazy(one)]
        return max((one.numel() * one.element_size() for one in parameters), default=0)
