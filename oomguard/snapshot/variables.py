"""Find and save what code can change without an attribute: closure cells, globals and class attributes."""

from __future__ import annotations

import dis
import functools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from oomguard.objects import functions_in, is_users
from oomguard.snapshot.containers import Limits, Place, Saved, Saver, as_it_is, is_machinery_package

CALLABLES = (FunctionType, MethodType, functools.partial)
_MAX_FUNCTIONS = 500  # That one step reaches by name.


class Cells(MutableMapping[str, Any]):
    """The variables that a function closes over, as a mapping. Those in `seen` belong to another one."""

    def __init__(self, function: FunctionType, seen: dict[int, Any]) -> None:
        self._cells = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in seen:
                self._cells[name] = seen[id(cell)] = cell

    def copy(self) -> dict[str, Any]:
        try:
            return {name: cell.cell_contents for name, cell in self._cells.items()}
        except ValueError:  # A variable has no value yet.
            return dict(self)

    def __getitem__(self, name: str) -> Any:
        try:
            return self._cells[name].cell_contents
        except ValueError:  # The variable has no value yet.
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._cells[name].cell_contents = value

    def __delitem__(self, name: str) -> None:
        del self._cells[name].cell_contents

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self._cells if name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Names(MutableMapping[str, Any]):
    """Some of the names of a module's globals or of a class, as a mapping. Which ones never changes."""

    def __init__(self, owner: dict[str, Any] | type, names: Iterable[str]) -> None:
        self._owner, self.names = owner, tuple(dict.fromkeys(names))
        self._table = vars(owner) if isinstance(owner, type) else owner
        self.title = str(owner.__name__ if isinstance(owner, type) else owner.get("__name__", "globals"))

    def copy(self) -> dict[str, Any]:
        return {name: self._table[name] for name in self.names if name in self._table}

    def __getitem__(self, name: str) -> Any:
        return self._table[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(self._owner, type):
            setattr(self._owner, name, value)
        else:
            self._owner[name] = value

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name) if isinstance(self._owner, type) else self._owner.pop(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Globals:
    """The globals and class attributes that the user's code names, starting from some functions and classes.

    Attributes:
        namespaces: Those variables, by the id of their module's globals or of their class.
        closures: The functions on the way that have variables of their own.
        library_files: Some files whose code is known not to be the user's.
        additions: Counts the changes to the first two.
    """

    def __init__(self) -> None:
        self.namespaces: dict[int, Names] = {}
        self.closures: list[FunctionType] = []
        self.library_files: set[str] = set()
        self.additions = 0
        self._seen: set[object] = set()
        self._users: set[CodeType] = set()  # That of the steps, which is asked about for each batch.
        self._packages: set[str] = set()

    def add_package(self, module: str | None) -> None:
        """Count this package as the user's, even if it is installed."""
        if module and not is_machinery_package(module):
            self._packages.add(module.partition(".")[0])
            self.library_files.clear()

    def is_users(self, function: FunctionType) -> bool:
        return self.is_users_code(function.__code__, function.__globals__)

    def is_users_code(self, code: CodeType, its_globals: dict[str, Any]) -> bool:
        package = str(its_globals.get("__name__")).partition(".")[0]
        return is_users(code.co_filename) or package in self._packages

    def add_function(self, function: FunctionType, is_run: bool = False) -> bool:
        """Returns whether it is the user's. One that `is_run` for certain makes its whole package so."""
        code = function.__code__
        if code in self._users:
            return True
        if is_run:
            self.add_package(function.__module__)
        if not self.is_users(function):
            return False
        if code not in self._seen and len(self._seen) <= _MAX_FUNCTIONS:
            self._seen.add(code)
            self._add(function.__globals__, *_names_in(code))
        if is_run:
            self._users.add(code)
        return True

    def add_classes(self, kinds: Sequence[type]) -> None:
        if self._seen.issuperset(kinds):
            return
        for base in (base for kind in kinds for base in kind.__mro__):
            if base not in self._seen:
                self._seen.add(base)
                members = vars(base).items()
                functions = (one for _, member in members for one in functions_in(member))
                if any(map(self.is_users, functions)):
                    self._add(base, (), [name for name, _ in members])

    def _add(self, owner: dict[str, Any] | type, assigned: Iterable[str], used: Iterable[str]) -> None:
        self.additions += 1
        table, variables = vars(owner) if isinstance(owner, type) else owner, list(assigned)
        for name in [name for name in used if name in table]:
            value = table[name]
            if functions := functions_in(value):
                for function in functions:
                    is_new = function.__code__ not in self._seen
                    self.add_function(function)
                    has_variables = set(function.__code__.co_freevars) - {"__class__"}
                    if is_new and has_variables and self.is_users(function):
                        self.closures.append(function)
            elif isinstance(value, type):
                self.add_classes([value])
            elif isinstance(value, ModuleType):  # As in `settings.steps += 1`.
                is_own = is_users(str(vars(value).get("__file__") or "<frozen>"))
                if is_own and (key := (value.__name__, *used)) not in self._seen:
                    self._seen.add(key)
                    self._add(vars(value), (), used)
            elif not name.startswith(("__", "_abc")):
                variables.append(name)
        known = self.namespaces[id(owner)].names if id(owner) in self.namespaces else ()
        if not set(variables).issubset(known):
            self.namespaces[id(owner)] = Names(owner, (*known, *variables))


class CodeSaver(Saver):
    """Also saves the variables of the user's functions, and adds the globals that they name to `found`."""

    def __init__(self, limits: Limits, found: Globals, seen: dict[int, Any] | None = None) -> None:
        super().__init__(limits, seen)
        self._found = found

    @abstractmethod
    def _save_owner(self, owner: Any, depth: int) -> None:
        """Save an object that is called, or whose method is."""

    def save_callable(self, function: Any, depth: int = 0) -> None:
        """Code that is known to run is at depth 0, and counts as the user's even if it is installed."""
        place = Place(None, getattr(function, "__name__", type(function).__name__))
        if isinstance(function, functools.partial):
            self.save((*function.args, *function.keywords.values()), place, depth)
            self.save_callable(function.func, depth)
        elif isinstance(function, MethodType):
            self.save_callable(function.__func__, depth)
            self._save_owner(function.__self__, depth)
        elif not isinstance(function, FunctionType):
            self._save_owner(function, depth)
        else:
            self.seen[id(function)] = function
            if self._found.add_function(function, is_run=not depth):
                cells = Cells(function, self.seen)
                variables = cells.copy()
                if not depth and "self" in variables:
                    self._save_owner(variables["self"], depth)
                if variables or function.__closure__:
                    self._fill(Saved(cells, as_it_is, place, variables), depth)
                if function.__defaults__:
                    self.save(function.__defaults__, place, depth)
            elif (inner := vars(function).get("__wrapped__")) is not None and id(inner) not in self.seen:
                self.save_callable(inner, depth)

    def save_globals(self) -> None:
        """Call last. What it saves may lead to further code, which it then saves too."""
        found, done = self._found, -1
        while done != found.additions:
            done = found.additions
            for one in (*found.closures, *found.namespaces.values()):
                if id(one) in self.seen:
                    continue
                self.seen[id(one)] = one
                if type(one) is Names:
                    self._fill(Saved(one, as_it_is, Place(None, one.title), one.copy()), 0)
                else:
                    self.save_callable(one, 1)


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that this code and the code inside it assign to, and all the names that they use."""
    assigned = [one.argval for one in dis.get_instructions(code) if one.opname == "STORE_GLOBAL"]
    used = list(code.co_names)
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        assigned += _names_in(inner)[0]
        used += _names_in(inner)[1]
    return tuple(assigned), tuple(dict.fromkeys(used))
