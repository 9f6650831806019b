"""The project's Python files as syntax trees. Nothing is imported or run."""

import ast
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

# A search for a class gives up after this many folders, as in a project that is a home folder.
_MOST_FOLDERS = 2000
_LARGEST_FILE = 1_000_000
# Calls that a module may make while it is imported, by the start of their full names.
_HARMLESS_CALLS = (
    "logging.getLogger", "collections.", "typing.", "torch.device", "torch.cuda.is_available", "math.",
    "functools.partial", "dict", "list", "tuple",
)  # fmt: skip


@dataclass(frozen=True)
class Module:
    """One Python file, under the name that imports it."""

    name: str
    tree: ast.Module
    is_package: bool

    @cached_property
    def imports(self) -> dict[str, str]:
        """The full name of what each imported name stands for."""
        names = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    names[alias.asname or top] = alias.name if alias.asname else top
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    names[alias.asname or alias.name] = f"{self.origin(node)}.{alias.name}"
        return names

    def origin(self, node: ast.ImportFrom) -> str:
        """The full name of the module that the statement imports from."""
        if not node.level:
            return node.module or ""
        parts = self.name.split(".")
        package = parts[: max(len(parts) - node.level + self.is_package, 0)]
        return ".".join(filter(None, [*package, node.module]))

    def full_name(self, node: ast.expr) -> str:
        """What a dotted name stands for, such as `torch.nn.Linear` for `nn.Linear`. Else empty."""
        if isinstance(node, ast.Name):
            return self.imports.get(node.id, node.id)
        if isinstance(node, ast.Attribute) and (owner := self.full_name(node.value)):
            return f"{owner}.{node.attr}"
        return ""

    def classes(self) -> list["Class"]:
        """Those at its top level. Of two with one name, the later one counts."""
        by_name = {node.name: node for node in self.tree.body if isinstance(node, ast.ClassDef)}
        return [Class(self, node) for node in by_name.values()]


@dataclass(frozen=True)
class Class:
    """A class at the top level of one of the project's files."""

    module: Module
    node: ast.ClassDef

    @property
    def name(self) -> str:
        """As `_target_` takes it."""
        return f"{self.module.name}.{self.node.name}"

    @property
    def constructor(self) -> ast.FunctionDef | None:
        """Its own `__init__`."""
        for node in self.node.body:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                return node
        return None

    @property
    def parameters(self) -> list[str]:
        """The names of its constructor's parameters, without `self`, `*args` and `**kwargs`."""
        if self.constructor is None:
            return []
        arguments = self.constructor.args
        return [each.arg for each in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)][1:]

    def attribute_of(self, node: ast.AST) -> str | None:
        """The `x` in `self.x`, whatever the constructor calls `self`."""
        if self.constructor is None or not isinstance(node, ast.Attribute):
            return None
        own = [*self.constructor.args.posonlyargs, *self.constructor.args.args][:1]
        if isinstance(node.value, ast.Name) and node.value.id in [each.arg for each in own]:
            return node.attr
        return None

    def assigned(self) -> list[str]:
        """The attributes that any of its methods sets or registers, once for each place that does."""
        names = []
        for node in ast.walk(self.node):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names.append(self.attribute_of(node))
            match node:
                case ast.Call(function, [ast.Constant(str(name)), *_]):
                    if self.attribute_of(function) in ("register_buffer", "register_parameter", "add_module"):
                        names.append(name)
        return [name for name in names if name]

    def plain_assignments(self) -> dict[str, ast.expr]:
        """The attributes that the constructor always sets and nothing else does, each with its expression."""
        values: dict[str | None, ast.expr] = {}
        for statement in self.constructor.body if self.constructor else ():
            match statement:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(items)) if len(targets) == len(items):
                    values |= zip(map(self.attribute_of, targets), items, strict=True)
                case ast.Assign(targets, value):
                    values |= dict.fromkeys(map(self.attribute_of, targets), value)
                case ast.AnnAssign(target, value=ast.expr() as value):
                    values[self.attribute_of(target)] = value
        assigned = self.assigned()
        return {name: value for name, value in values.items() if name and assigned.count(name) == 1}


class ProjectCode:
    """The Python files under a project's import roots."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = roots
        self._modules: dict[str, Module | None] = {}

    def module(self, name: str) -> Module | None:
        """The module of this name, if it is one of the project's and can be parsed."""
        if name not in self._modules:
            self._modules[name] = self._parse(name)
        return self._modules[name]

    def find_class(self, name: str) -> Class | None:
        """The class with this full name."""
        module = self.module(name.rpartition(".")[0])
        if module is None:
            return None
        return next((each for each in module.classes() if each.name == name), None)

    def classes(self) -> Iterator[Class]:
        """The classes of all its modules."""
        names = (name for root in self._roots for name in _module_names(root))
        for name in dict.fromkeys(names):
            if module := self.module(name):
                yield from module.classes()

    def import_problem(self, name: str, seen: set[str] | None = None) -> str | None:
        """Why importing one of the project's modules may fail or start something, if it may."""
        seen = set() if seen is None else seen
        parts = name.split(".")
        for count in range(1, len(parts) + 1):
            module = self.module(".".join(parts[:count]))
            if module is None or module.name in seen:
                continue
            seen.add(module.name)
            for statement in module.tree.body:
                if problem := self._statement_problem(module, statement, seen):
                    return problem
        return None

    def _statement_problem(self, module: Module, statement: ast.stmt, seen: set[str]) -> str | None:
        names = []
        match statement:
            case ast.Import(aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(_, aliases):
                names = [f"{module.origin(statement)}.{alias.name}" for alias in aliases]
            case ast.FunctionDef() | ast.ClassDef():
                return None
            case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), orelse=[]):
                return None
        for name in names:
            top = name.partition(".")[0]
            if not self._is_importable(top):
                return f"{module.name} imports {top}, which is not installed"
            if problem := self.import_problem(name, seen):
                return problem
        for node in ast.walk(statement):
            if isinstance(node, ast.Call) and not module.full_name(node.func).startswith(_HARMLESS_CALLS):
                return f"importing {module.name} would run its line {node.lineno}"
        return None

    def _is_importable(self, top: str) -> bool:
        if not top.isidentifier():
            return False
        if self.module(top) or any((root / top).is_dir() for root in self._roots):
            return True
        # For a name without dots, this imports nothing.
        return top in sys.modules or find_spec(top) is not None

    def _parse(self, name: str) -> Module | None:
        parts = name.split(".")
        # The name may come from a checkpoint, and must not lead out of the project.
        if not all(part.isidentifier() for part in parts):
            return None
        for root in self._roots:
            for path in (root.joinpath(*parts, "__init__.py"), root.joinpath(*parts).with_suffix(".py")):
                try:
                    if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
                        continue
                    with warnings.catch_warnings(action="ignore"):
                        return Module(name, ast.parse(path.read_bytes()), path.name == "__init__.py")
                except (OSError, SyntaxError, ValueError, RecursionError):
                    return None
        return None


def _module_names(root: Path) -> Iterator[str]:
    for folder, inner, files in islice(os.walk(root), _MOST_FOLDERS):
        if "pyvenv.cfg" in files or "conda-meta" in inner:
            inner.clear()
            continue
        inner[:] = sorted(name for name in inner if name.isidentifier() and name != "node_modules")
        package = Path(folder).relative_to(root).parts
        for file in sorted(files):
            if file == "__init__.py":
                yield ".".join(package)
            elif file.endswith(".py") and file != "__main__.py":
                yield ".".join([*package, file.removesuffix(".py")])
