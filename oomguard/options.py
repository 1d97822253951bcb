"""This module defines the options that every guard takes, and checks their values."""

from __future__ import annotations

import difflib
import json
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NoReturn, Protocol, TypedDict, runtime_checkable

from oomguard.caveats import Strict
from oomguard.log import logger
from oomguard.units import parse_bytes

DEFAULT_REMEDIES = ("split", "checkpointing", "chunking", "offload")
REMEDIES = [*DEFAULT_REMEDIES, "bf16"]  # Each is the name of a module in `remedies/`.
WEIGHTINGS = ("auto", "samples", "sum")
ON_FAILURE = ("raise", "skip")
# Flags, environment variables and quoted YAML give every value as text.
_NOT_TEXT = ("enabled", "micro_batch_size", "min_micro_batch_size", "grow", "split", "strict", "wait")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


@runtime_checkable
class Splitter(Protocol):
    """A splitter counts and cuts the samples of a batch whose layout the guard does not know."""

    # `Any` for the integers too, since LightningCLI refuses a class whose annotations differ from these.
    def size(self, batch: Any) -> Any: ...

    def cut(self, batch: Any, start: Any, stop: Any) -> Any: ...


class GivenOptions(TypedDict, total=False):
    """These are the keyword options as a user may give them. `docs/reference.md` says what each one means."""

    enabled: bool
    remedies: Sequence[str] | str
    micro_batch_size: int | None
    min_micro_batch_size: int
    grow: bool
    weighting: Literal["auto", "samples", "sum"] | Callable[[Any], Any]
    split: Splitter | None
    blocks: Sequence[str] | str | None
    batch_dim: int | Sequence[Any] | Mapping[str, Any]
    strict: Strict
    wait: float
    host_limit: int | str | None
    on_failure: Literal["raise", "skip"]
    checkpoint_dir: str | os.PathLike[str] | Literal[False] | None


@dataclass
class Options:
    """These are the options with their defaults, checked and converted to plain Python values."""

    enabled: bool = True
    remedies: Sequence[str] = DEFAULT_REMEDIES
    micro_batch_size: int | None = None
    min_micro_batch_size: int = 1
    grow: bool = True
    weighting: str | Callable[[Any], Any] = "auto"
    split: Splitter | None = None
    blocks: Sequence[str] | None = None
    # One dimension, or a list or mapping that mirrors the batch. `None` marks a field all samples share.
    batch_dim: Any = 0
    strict: Strict = "auto"
    wait: float = 120
    host_limit: int | str | None = "auto"
    on_failure: str = "raise"
    checkpoint_dir: str | Literal[False] | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        known = [field.name for field in fields(cls)]
        for name in given.keys() - set(known):
            hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1))
            raise TypeError(f"oomguard has no option {name!r}.{hint} The options are: {', '.join(known)}.")
        return cls(**given)

    @staticmethod
    def enabled_in(given: Mapping[str, Any]) -> bool:
        return _from_text(given.get("enabled")) is not False

    def __post_init__(self) -> None:
        for name in _NOT_TEXT:
            setattr(self, name, _from_text(getattr(self, name)))
        self.remedies = _names("remedies", self.remedies)
        if not set(self.remedies) <= set(REMEDIES) or len(set(self.remedies)) < len(self.remedies):
            _refuse("remedies", self.remedies, f"a list of {_listed(REMEDIES)}, each at most once")
        if _from_text(self.blocks) is None:
            self.blocks = None
        else:
            self.blocks = _names("blocks", self.blocks)
            if not self.blocks:
                _refuse("blocks", self.blocks, "class names or module paths, or None to have them found")
        self._check_sizes()
        for name in ("enabled", "grow"):
            if not isinstance(getattr(self, name), bool):
                _refuse(name, getattr(self, name), "True or False")
        if not isinstance(self.strict, bool) and self.strict not in ("auto", "verified"):
            _refuse("strict", self.strict, '"auto", True, False or "verified"')
        if not callable(self.weighting) and self.weighting not in WEIGHTINGS:
            allowed = f"{_listed(WEIGHTINGS)}, or a function from a batch to its loss's denominator"
            _refuse("weighting", self.weighting, allowed)
        if self.split is not None and (isinstance(self.split, type) or not isinstance(self.split, Splitter)):
            _refuse("split", self.split, "an object with size(batch) and cut(batch, start, stop), or None")
        self.batch_dim = _dimensions(self.batch_dim)
        if not (_is_integer(self.wait) or isinstance(self.wait, float)) or not 0 <= self.wait < math.inf:
            _refuse("wait", self.wait, "a number of seconds, 0 or more")
        self.host_limit = host_limit("host_limit", self.host_limit)
        if self.on_failure not in ON_FAILURE:
            _refuse("on_failure", self.on_failure, _listed(ON_FAILURE))
        if _from_text(self.checkpoint_dir) is False:
            self.checkpoint_dir = False
        else:
            self.checkpoint_dir = directory_from("checkpoint_dir", self.checkpoint_dir)
        if self.checkpoint_dir and is_url(self.checkpoint_dir):
            _warn_unless_back_end_loads(self.checkpoint_dir)

    def _check_sizes(self) -> None:
        smallest, largest = self.min_micro_batch_size, self.micro_batch_size
        if not _is_integer(smallest) or smallest < 1:
            _refuse("min_micro_batch_size", smallest, "a whole number, 1 or more")
        if largest is None:
            return
        if not _is_integer(largest) or largest < smallest:
            _refuse("micro_batch_size", largest, f"None, or a whole number, {smallest} or more")
        if "split" not in self.remedies:
            _refuse("micro_batch_size", largest, 'None, unless `remedies` includes "split"')


def host_limit(name: str, value: int | str | None) -> int | str | None:
    if value is None or _from_text(value) is None:
        return None
    if str(value).strip().lower() == "auto":
        return "auto"
    allowed = '"auto", None, or a size above 0 such as "12GiB". A number counts bytes, and is not a share'
    return parse_bytes(value, name) or _refuse(name, value, allowed)


def is_url(location: str) -> bool:
    return "://" in location


def directory_from(name: str, value: object) -> str | None:
    """Read a directory as a config file gives it, where no shell expands it and `None` is only a word."""
    if _from_text(value) is None:
        return None
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        _refuse(name, value, "the path of a directory, a URL, or None")
    typed: str = os.fspath(value)
    if os.path.isdir(typed):
        return typed
    location = os.path.expanduser(os.path.expandvars(typed))
    if unset := re.search(r"\$\{?([A-Za-z_]\w*)", location):
        raise ValueError(
            f"{name}={typed!r} names the environment variable {unset[1]}, which is not set. Set it, or "
            "write the path out."
        )
    if re.match(r"\w\w+:/(?!/)", location):
        _refuse(name, value, "a URL as a string with both its slashes, since `Path` drops one")
    return location


def _warn_unless_back_end_loads(url: str) -> None:
    """A stop may come days later. This only imports the back end, and connects to nothing."""
    import fsspec  # type: ignore[import-untyped]

    try:
        for link in url.split("::"):
            fsspec.get_filesystem_class(link.partition("://")[0])
    except (ImportError, ValueError) as error:
        logger.warning(
            f"oomguard: checkpoint_dir={url!r} needs a back end that fsspec cannot load ({error}). Without "
            f"it, a last checkpoint stays in {tempfile.gettempdir()}, on this machine."
        )


def _from_text(value: Any) -> Any:
    """Read a word such as "false", a number or a list. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    if (word := value.strip().lower()) in _WORDS:
        return _WORDS[word]
    try:
        return json.loads(value)
    except ValueError:
        return value


def _names(name: str, value: object) -> tuple[str, ...]:
    """Read a list of names, or one string with commas between them, as a command line gives."""
    if isinstance(value, str):
        value = [name.strip(" '\"") for name in value.strip().strip("[]").split(",")] if value != "[]" else []
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        items = list(value)
        if all(isinstance(item, str) and item.strip() for item in items):
            return tuple(item.strip() for item in items)
    _refuse(name, value, f"a list of {_listed(REMEDIES)}" if name == "remedies" else "a list of names")


def _dimensions(value: Any, nested: bool = False) -> Any:
    value = _from_text(value)
    if _is_integer(value) or (nested and value is None):
        return value
    if isinstance(value, Mapping):
        return {key: _dimensions(item, nested=True) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_dimensions(item, nested=True) for item in value]
    _refuse("batch_dim", value, "a whole number, or a list or mapping with one (or None) for each field")


def _is_integer(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _listed(allowed: Iterable[str]) -> str:
    *first, last = (f'"{name}"' for name in allowed)
    return f"{', '.join(first)} or {last}"


def _refuse(name: str, value: object, allowed: str) -> NoReturn:
    raise ValueError(f"{name}={value!r} is not allowed. Give {allowed}.")
