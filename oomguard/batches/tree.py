"""Takes nested containers apart into a tree, and builds new containers of the same types from it.

The tree records what each container held at one moment, so later changes to the containers do not affect it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from torch import Tensor

from oomguard.batches import libraries
from oomguard.batches.containers import Branch, clear, empty, opened
from oomguard.batches.leaves import Path
from oomguard.introspection.objects import PLAIN_TYPES

MAX_DEPTH = 32
# A container that occurs twice is a branch in both places, so that it can be cut like any other. Repeats
# of repeats would multiply, so larger ones draw on an allowance, and become links once that is used up.
_SMALL_BRANCH = 32
_ALLOWANCE = 4096
_ALLOWANCE_PER_CHILD = 4


@dataclass(slots=True, eq=False)
class Link:
    """A reference to a branch that keeps the tree free of cycles and of great depth."""

    branch: Branch
    original: Any  # The user's own container.
    is_first: bool = False  # The branch lay too deep, and occurs nowhere else in the tree.


def tree_of(value: Any) -> Any:
    """Take `value` apart, opening each container once. A value that is no container is its own tree."""
    return _TreeMaker(value).tree


class _TreeMaker:
    """Makes the tree of one value, depth first, and remembers the containers that it has opened."""

    def __init__(self, value: Any) -> None:
        self._seen: dict[int, tuple[Any, Any]] = {}  # Holds each value, so that its id is not reused.
        self._too_deep: list[Branch] = []
        self._allowance: float = _ALLOWANCE
        self.tree = self._node(value, 0)
        while self._too_deep:
            self._descend(self._too_deep.pop(), 0)

    def _node(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor) or type(value) in PLAIN_TYPES:
            return value
        if id(value) in self._seen:
            _, node = self._seen[id(value)]
            if isinstance(node, Branch) and node.size > _SMALL_BRANCH:
                if node.size > self._allowance:
                    return Link(node, value)
                self._allowance -= node.size
            return node
        library = libraries.of(value)
        node = library.shallow_copy(value) if library else opened(value) or value
        self._seen[id(value)] = value, node
        if isinstance(node, Branch):
            if depth == MAX_DEPTH:
                self._too_deep.append(node)
                return Link(node, value, is_first=True)
            self._descend(node, depth)
        return node

    def _descend(self, branch: Branch, depth: int) -> None:
        size: float = 1
        if not branch.plain:
            self._allowance += _ALLOWANCE_PER_CHILD * len(branch.children)
            branch.children = [self._node(child, depth + 1) for child in branch.children]
            for child in branch.children:
                size += child.size if type(child) is Branch else math.inf if type(child) is Link else 1
        branch.size = size


def unlinked(node: Any) -> Any:
    """The branch that a link refers to, or else the node itself."""
    return node.branch if isinstance(node, Link) else node


def leaves(node: Any, with_plain: bool = False) -> Iterator[tuple[Path, Any]]:
    """Yield the path and value of each leaf. Those in plain branches, which may be long, only on request."""
    waiting: list[tuple[Path, Any]] = [((), node)]
    while waiting:
        path, node = waiting.pop()
        if type(node) is Link:
            if node.is_first:
                waiting.append((path[:MAX_DEPTH], node.branch))  # Or a long chain would give long paths.
        elif type(node) is not Branch:
            yield path, node
        elif with_plain or not node.plain:
            members = zip(reversed(node.keys), reversed(node.children), strict=True)
            waiting += [((*path, key), child) for key, child in members]


def _fresh(leaf: Any) -> Any:
    library = libraries.of(leaf)
    return library.shallow_copy(leaf) if library else leaf


class Builder:
    """Builds new containers from a tree. What the originals shared, the copies share, cycles included."""

    def __init__(self, convert: Callable[[Any], Any] = _fresh) -> None:
        self._convert = convert
        self._built: dict[int, Any] = {}  # By the id of the node.
        # Containers are made empty and filled later, so that they can refer to one another.
        self._unfilled: list[tuple[Branch, Any]] = []

    def build(self, node: Any) -> Any:
        built = self._start(node)
        while self._unfilled:
            branch, storage = self._unfilled.pop()
            branch.fill(storage, self._children(branch))
        return built

    def refill(self, container: Any, tree: Any) -> None:
        """Put the contents of a tree back into the container that it was made from."""
        self._reuse(container, tree)
        self.build(tree)

    def _reuse(self, container: Any, node: Any) -> None:
        if library := libraries.of(container):
            library.refill(container, _fresh(node))
        elif isinstance(node, Branch) and id(node) not in self._built:
            self._built[id(node)] = container
            if isinstance(container, tuple):
                for item, child in zip(container, node.children, strict=True):
                    self._reuse(item, child)
            elif node.type is not MappingProxyType:
                clear(container)
                self._unfilled.append((node, container))

    def _children(self, branch: Branch) -> list[Any]:
        return branch.children if branch.plain else list(map(self._start, branch.children))

    def _start(self, node: Any) -> Any:
        node = node.branch if type(node) is Link else node
        if id(node) not in self._built:
            if type(node) is not Branch:
                self._built[id(node)] = self._convert(node)
            elif issubclass(node.type, tuple):
                self._build_tuple(node)
            else:
                self._built[id(node)], storage = empty(node.type)
                self._unfilled.append((node, storage))
        return self._built[id(node)]

    def _build_tuple(self, outermost: Branch) -> None:
        """A tuple cannot be filled later, so the tuples inside it come first, however deep they lie."""
        waiting = [(outermost, False)]
        while waiting:
            branch, is_ready = waiting.pop()
            if is_ready:
                self._built[id(branch)] = branch.fill(self._children(branch))
            elif id(branch) not in self._built:
                waiting.append((branch, True))
                inner = map(unlinked, () if branch.plain else branch.children)
                waiting += [(b, False) for b in inner if type(b) is Branch and issubclass(b.type, tuple)]


def build(tree: Any, convert: Callable[[Any], Any] = _fresh) -> Any:
    """New containers around the converted leaves of a tree."""
    return Builder(convert).build(tree)
