"""Reports the modules that the user's code imports, and where else Python looked for them.

Events: `code` with a stamp; `absent` for a module's file that would have been taken; `uses` for a module of
the user's; `import` for a name that the usual search path answers, `loaded` for one that only a library
imported, and `package` for a name in another folder of installed packages.
"""

from __future__ import annotations

import builtins
import importlib
import importlib.machinery
import os
import sys
from types import CodeType
from typing import Any

from .callers import Caller, Report, find_caller, is_evaluated, origin_of_frame
from .files import FileHooks
from .origins import LIBRARY, PYTHON, USER, busy, origin_of
from .readers import NATIVE, watch_readers

_STANDARD = getattr(sys, "stdlib_module_names", sys.builtin_module_names)


class ImportHooks:
    def __init__(self, report: Report, files: FileHooks, usual: list[str], every_library: bool) -> None:
        """`usual` is the search path that the build itself can look at. Other folders are reported."""
        self._report, self._files = report, files
        self.usual, self._every_library = set(usual), every_library
        # The user's modules, by name.
        self.modules: dict[str, CodeType | None] = {}
        self._packages: set[str] = set()
        self._libraries: set[str] = set()
        # The module that is being compiled: what is reported meanwhile belongs to it.
        self.compiling: str | None = None

    def install(self) -> None:
        bootstrap: Any = sys.modules["importlib._bootstrap"]
        loader_type: Any = importlib.machinery.SourceFileLoader
        stock_code, stock_load = loader_type.get_code, bootstrap._load_unlocked
        stock_statement, stock_function = builtins.__import__, bootstrap._gcd_import

        def get_code(loader: Any, name: str) -> Any:
            with busy:
                if origin_of(loader.path) == USER:
                    return self._compile(loader, name)
                # `python -m` runs a module without loading it.
                self._note_library(name, loader.path)
            return stock_code(loader, name)

        def load(spec: Any) -> Any:
            self._loading(spec)
            module = stock_load(spec)
            watch_readers(spec.name, module, self._files)
            return module

        # A module is loaded once, but counts for everyone who imports it.
        def statement(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            module = stock_statement(name, globals, locals, fromlist, level)
            frame = sys._getframe().f_back
            # Native code imports with an empty list, on top of whichever frame has called it.
            if (
                frame
                and not level
                and fromlist != []
                and (is_evaluated(frame) or origin_of_frame(frame) == USER)
            ):
                with busy:
                    if (caller := find_caller()) and caller.is_direct:
                        self.note(name, caller)
            full = getattr(module, "__name__", name) if level else name
            if isinstance(full, str) and full.partition(".")[0] in self._packages:
                with busy:
                    caller = find_caller(importing=True)
                    for each in (full, *(f"{full}.{member}" for member in fromlist or ())) if caller else ():
                        self._note_uses(each, caller)
            return module

        def function(name: str, package: str | None = None, level: int = 0) -> Any:
            module = stock_function(name, package, level)
            with busy:
                full = bootstrap._resolve_name(name, package, level) if level else name
                if caller := find_caller(importing=True):
                    (self._note_uses if caller.is_framework else self.note)(full, caller)
            return module

        loader_type.get_code, bootstrap._load_unlocked = get_code, load
        builtins.__import__, bootstrap._gcd_import = statement, function
        sys.meta_path.append(self)
        for name in NATIVE.keys() & sys.modules.keys():
            watch_readers(name, sys.modules[name], self._files)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """As the last of the finders, it is asked only for modules that are not there."""
        with busy:
            caller = find_caller(importing=True)
            if caller and not caller.is_framework:
                if path is None:
                    self.note(name, caller)
                for folder in path or ():
                    if origin_of(folder) == USER:
                        self._is_in(folder, name.rpartition(".")[2], caller)

    def note(self, name: str, caller: Caller | None, shadows: bool = True) -> None:
        """Report all that decides where a module comes from. Call it while `busy`."""
        self._note_uses(name, caller)
        top = name.partition(".")[0]
        if top in _STANDARD or top == "__main__":
            return
        for folder in (os.path.abspath(each) for each in sys.path if isinstance(each, str)):
            if folder in self.usual or origin_of(folder) == PYTHON or folder.endswith(".zip"):
                continue
            stem = os.path.join(folder, top)
            if origin_of(stem) == LIBRARY:
                self._report("package", stem, None, caller)
                if os.path.exists(stem) or os.path.exists(f"{stem}.py"):
                    return
            elif shadows and self._is_in(folder, top, caller):
                return
        self._report("import" if shadows else "loaded", top, None, caller)

    def note_script(self, path: str) -> None:
        """Report a program's main file, which no loader sees. Call it while `busy`."""
        if origin_of(path) == USER and os.path.isfile(path):
            self._compile(importlib.machinery.SourceFileLoader("__main__", path), "__main__")

    def _is_in(self, folder: str, name: str, caller: Caller | None) -> bool:
        stem = os.path.join(os.path.abspath(folder), name)
        for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if os.path.isfile(file):
                return True
            self._report("absent", file, None, caller)
        return False

    def _note_uses(self, name: str, caller: Caller | None) -> None:
        while name:
            if name in self.modules:
                self._report("uses", name, None, caller)
            name = name.rpartition(".")[0]

    def _loading(self, spec: Any) -> None:
        if not spec.has_location:
            return
        with busy:
            self._note_library(spec.name, spec.origin)
            if origin_of(spec.origin) == USER and not isinstance(
                spec.loader, importlib.machinery.SourceFileLoader
            ):
                self._register(spec.name, getattr(spec.loader, "archive", spec.origin), None)

    def _note_library(self, name: str, path: str) -> None:
        top = name.partition(".")[0]
        if self._every_library and top not in self._libraries and origin_of(path) == LIBRARY:
            self._libraries.add(top)
            self.note(top, None, shadows=False)

    def _compile(self, loader: Any, name: str) -> CodeType:
        # Never from a .pyc, which misses an edit of equal length within a second.
        stamp = self._files.settled_stamp(loader.path)
        code = compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True)
        self._register(name, loader.path, code, stamp)
        return code

    def _register(self, name: str, path: str, code: CodeType | None, stamp: object = None) -> None:
        path = os.path.abspath(path)
        self.modules[name] = code
        self._packages.add(name.partition(".")[0])
        self._report("uses", name, None, find_caller(importing=True))
        self.compiling = name
        try:
            self._report("code", path, stamp or self._files.settled_stamp(path), None)
            if os.path.basename(path) == f"{name.rpartition('.')[2]}.py":
                self._report("absent", os.path.join(path.removesuffix(".py"), "__init__.py"), None, None)
            self.note(name, None)
        finally:
            self.compiling = None
