"""What every module has."""

from torch import nn

# Hooks, tables of members and the mode: torch's own attributes, as against those of a module's author.
TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))
