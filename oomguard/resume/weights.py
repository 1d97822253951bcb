"""The weights are too large to copy for each restart point, so they are only watched."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from oomguard.diagnostics.host_limits import host_budget
from oomguard.host_copies import has_same_values, host_copy
from oomguard.model_index import Layers
from oomguard.resume.buffers import checksums_of
from oomguard.snapshot.tensors import overwrite
from oomguard.snapshot.values import FlatCopy, OnOOM, samples_of
from oomguard.tensors import is_dense, is_plain
from oomguard.writes import versions_of

_SAMPLED_VALUES = 16
_NOT_UNDONE = (
    "code that had run before the stop has run again, and CPU memory had no room for a copy of the weights, "
    "so its changes to them may count twice."
)


class WeightsMark:
    """This notices a change to the weights.

    Versions show every write in place. One through `.data` moves no version, and shows only in the few values
    that are kept of the `sampled` parameters.
    """

    _checksums: Sequence[Tensor] = ()

    def __init__(
        self, layers: Layers, parameters: Sequence[Tensor], sampled: Sequence[Tensor], on_oom: OnOOM
    ) -> None:
        self._layers = layers
        self._parameters, self._sampled, self._versions = parameters, sampled, versions_of(parameters)
        views = samples_of(sampled, _SAMPLED_VALUES)
        self._samples = (
            FlatCopy(views, False, on_oom) if views and not views[0].is_cpu else _numbers_in(views)
        )

    def read_all(self, on_oom: OnOOM) -> None:
        """Go by all their values, so that a change that has been undone, such as a swap, does not count."""
        if all(map(is_plain, self._parameters)) and not self.has_changed():
            self._checksums = checksums_of(self._parameters, on_oom)

    def has_changed(self) -> bool:
        if self._layers.replaced():
            return True
        if self._checksums and (now := checksums_of(self._parameters, lambda _: None)):
            return not all(map(has_same_values, now, self._checksums))
        if versions_of(self._parameters) != self._versions:
            return True
        now = samples_of(self._sampled, _SAMPLED_VALUES)
        if isinstance(self._samples, FlatCopy):
            return bool(self._samples.differences(now, lambda _: None))
        return repr(_numbers_in(now)) != repr(self._samples)  # As text, NaN equals NaN.

    @staticmethod
    def worth_sampling(parameters: Sequence[Tensor]) -> list[Tensor]:
        """Return those at both ends of the trained parameters, and of the frozen, such as a teacher's."""
        plain = [one for one in parameters if type(one) is nn.Parameter and one.is_floating_point()]
        plain = [one for one in plain if one.device == plain[0].device and is_dense(one) and not one.is_meta]
        trained, frozen = ([one for one in plain if one.requires_grad == wanted] for wanted in (True, False))
        ends = (*trained[:2], *trained[-2:], *frozen[:1], *frozen[-1:])
        return list({id(one): one for one in ends}.values())


def _numbers_in(views: Sequence[Tensor]) -> list[list[float]]:
    """On a CPU this is quicker than a copy."""
    return list(map(Tensor.tolist, views))


def weights_restorer(model: nn.Module, warn_inexact: Callable[[str], None]) -> Callable[[], None]:
    """Return a function that sets the weights and buffers back to these.

    Those for which the host has no room are only watched, since few hooks change any.
    """
    state = {name: one for name, one in model.state_dict().items() if type(one) is Tensor and is_dense(one)}
    before = {name: host_copy(one) for name, one in state.items() if host_budget.take(one.nbytes)}
    others = [name for name in state if name not in before]
    checksums = checksums_of(map(state.__getitem__, others), lambda _: None)

    def restore() -> None:
        now = model.state_dict()
        for name in before.keys() & now.keys():
            if before[name].shape == now[name].shape:
                overwrite(now[name], before[name])  # It moves no version, since a graph may hold the tensor.
        later = checksums_of((now[name] for name in others if name in now), lambda _: None)
        if not (len(others) == len(checksums) == len(later) and all(map(has_same_values, later, checksums))):
            warn_inexact(_NOT_UNDONE)

    return restore
