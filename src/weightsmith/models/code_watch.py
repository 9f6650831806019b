"""Finds what the user's code depends on by watching it run: its modules, libraries and environment."""

import dis
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

from weightsmith.storage.digests import digest_bytes, digest_file, digest_variable
from weightsmith.storage.libraries import distributions_of, library_version
from weightsmith.storage.paths import code_path

# Facts as the engine records them: `code:PATH`, `imports:DISTRIBUTION` and `env:NAME`. None is absence.
Found = dict[str, str | None]

_INSTALLED = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),
    )
)


def is_user_code(filename: str) -> bool:
    """Whether a file is neither Python's, an installed package's nor ours."""
    return not filename.startswith("<") and not os.path.realpath(filename).startswith(_INSTALLED)


class CodeWatch:
    """The model's code stays loaded between jobs, so what it needs counts for every job of the worker.

    Data and metric functions run in `separately()`, and count only for the job that called them.
    """

    def __init__(self) -> None:
        self.of_model: Found = {}
        self.of_job: Found = {}
        self._found = self.of_model
        self._modules: list[str] = []
        self._files: set[str] = set()
        self._root = Path()
        self._environment: dict[str, str] = {}
        self._import_roots: Sequence[str] = ()

    def start(self, root: Path, import_roots: Sequence[str]) -> None:
        """Make the project importable, and watch for the rest of this process's life."""
        self._root = root
        # Model code may set variables; what counts is what it was started with.
        self._environment = dict(os.environ)
        self._import_roots = import_roots
        sys.path[:0] = [os.path.abspath(root / folder) for folder in import_roots]
        watch = self
        loader_type = importlib.machinery.SourceFileLoader
        stock_get_code = loader_type.get_code

        def get_code(loader: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
            return watch._compile(loader, name) if is_user_code(loader.path) else stock_get_code(loader, name)

        class WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
            def __getitem__(self, key: str) -> Any:
                watch._note_variable(key)
                return super().__getitem__(key)

        loader_type.get_code = get_code  # type: ignore[assignment]
        os.environ.__class__ = WatchedEnvironment

    @contextmanager
    def separately(self) -> Iterator[None]:
        """Forget the modules imported inside, so that a later job that needs them is seen to."""
        outer, self._found, count = self._found, self.of_job, len(self._modules)
        try:
            yield
        finally:
            self._found = outer
            while len(self._modules) > count:
                package, _, leaf = (name := self._modules.pop()).rpartition(".")
                module = sys.modules.pop(name, None)
                if module is not None and getattr(sys.modules.get(package), leaf, None) is module:
                    delattr(sys.modules[package], leaf)

    def note_import(self, name: str) -> None:
        """Record where `name` could come from: a new file there, or a new version, changes the model."""
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or not self._import_roots:
            return
        for folder in self._import_roots:
            stem = self._root.joinpath(folder, *name.split("."))
            for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
                if file.is_file():
                    return
                self._found.setdefault(self._fact(file), None)
        for distribution in distributions_of(top):
            self._found[f"imports:{distribution}"] = library_version(distribution)

    def note_extensions(self) -> None:
        """Record the project's compiled modules, which no source loader sees."""
        for module in list(sys.modules.values()):
            loader = getattr(module, "__dict__", {}).get("__loader__")
            if isinstance(loader, importlib.machinery.ExtensionFileLoader) and is_user_code(loader.path):
                key = self._fact(Path(loader.path))
                if key not in self.of_model:
                    self.of_model[key] = digest_file(Path(loader.path))

    def _fact(self, file: Path) -> str:
        return f"code:{code_path(file, self._root, self._import_roots)}"

    def _compile(self, loader: importlib.machinery.SourceFileLoader, name: str) -> CodeType:
        # Never from a .pyc, which misses an edit of equal length within a second. This way the
        # digest is of the very bytes that run.
        source = loader.get_data(loader.path)
        self._found[self._fact(Path(loader.path))] = digest_bytes(source)
        if self._is_found_by_pythonpath(Path(loader.path)):
            self._found["env:PYTHONPATH"] = digest_variable("PYTHONPATH", self._environment)
        self._modules.append(name)
        self._files.add(loader.path)
        code = compile(source, loader.path, "exec", dont_inherit=True)
        for imported in (name, *_absolute_imports(code)):
            self.note_import(imported)
        return code

    def _is_found_by_pythonpath(self, file: Path) -> bool:
        def holds(folders: Iterable[str]) -> bool:
            return any(
                file.is_relative_to(os.path.abspath(self._root / folder)) for folder in folders if folder
            )

        return holds(self._environment.get("PYTHONPATH", "").split(os.pathsep)) and not holds(
            self._import_roots
        )

    def _note_variable(self, key: str) -> None:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in (
            "os",
            "collections.abc",
            "_collections_abc",
        ):
            # A copy or a loop over the whole environment says nothing about what is needed.
            if frame.f_code.co_name not in ("get", "getenv", "__contains__", "setdefault"):
                return
            frame = frame.f_back
        if frame.f_code.co_filename in self._files:
            self._found.setdefault(f"env:{key}", digest_variable(key, self._environment))


def _absolute_imports(code: CodeType) -> Iterator[str]:
    """The top-level packages that the code imports, also inside functions that have not run."""
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    for level, instruction in zip(instructions, instructions[2:], strict=False):
        if instruction.opname == "IMPORT_NAME" and level.argval == 0:
            yield instruction.argval.partition(".")[0]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _absolute_imports(constant)


watch = CodeWatch()
