"""Reports the modules that the user's code imports, and where else Python looked for them.

Events:

    code         a module's file, with its stamp
    absent       a file that would have been taken for a module, had it been there
    uses         the name of a module of the user's
    import       a name that the usual search path answers
    loaded       such a name that only a library imported
    package      a name in another folder of installed packages
    untracked    a function that can't be hooked in this version of Python or of a library
"""

from __future__ import annotations

import builtins
import importlib
import importlib.util
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any

from .callers import Caller, Report, find_caller, is_evaluated, origin_of_frame
from .files import FileHooks
from .origins import LIBRARY, PYTHON, USER, busy, origin_of
from .readers import ReaderHooks

# The private functions of `importlib._bootstrap` that are replaced. No public hook sees the same imports:
# - Every module is loaded by `_load_unlocked`. A finder of ours would miss those that an earlier finder
#   takes, and would have to replace each module's loader to learn when it has run.
# - `importlib.import_module` calls `_gcd_import`, even for a module that is loaded already. Replacing the
#   public function would miss the code that has already taken it by `from importlib import import_module`.
BOOTSTRAP_FUNCTIONS = ("_load_unlocked", "_gcd_import")

# Python 3.9 has no list of the standard library.
_STANDARD_MODULES = getattr(sys, "stdlib_module_names", sys.builtin_module_names)


class ImportHooks:
    """Sees imports by wrapping parts of the import system, and failed ones as its last finder."""

    def __init__(self, report: Report, files: FileHooks, usual_path: list[str], every_library: bool) -> None:
        """`usual_path` is the search path that the build itself can look at. Other folders are reported.

        With `every_library`, a library counts even if only another library has imported it.
        """
        self._report = report
        self._files = files
        self._readers = ReaderHooks(report, files)
        self._every_library = every_library
        self.usual_path = set(usual_path)
        # By name, with their code if they are compiled from source.
        self.user_modules: dict[str, CodeType | None] = {}
        # Top-level names.
        self._user_packages: set[str] = set()
        self._reported_libraries: set[str] = set()
        # The module that is being compiled: what is reported meanwhile belongs to it.
        self.compiling: str | None = None

    def install(self) -> None:
        """Report imports from now on, and track the native readers of the libraries that are imported."""
        self._wrap_source_loader()
        self._wrap_import_statement()
        bootstrap = sys.modules.get("importlib._bootstrap")
        missing = [name for name in BOOTSTRAP_FUNCTIONS if not hasattr(bootstrap, name)]
        if missing:
            version = ".".join(map(str, sys.version_info[:3]))
            self._report("untracked", f"importlib._bootstrap.{missing[0]} in Python {version}", None, None)
        else:
            self._wrap_bootstrap(bootstrap)
        sys.meta_path.append(self)
        self._readers.wrap_loaded_modules()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        """Report where a missing module was looked for. As the last finder, it is asked for no others."""
        with busy:
            caller = find_caller(importing=True)
            if caller is None or caller.is_framework:
                return
            if path is None:
                self.note(name, caller)
                return
            for folder in path:
                if origin_of(folder) == USER:
                    self._look_in(folder, name.rpartition(".")[2], caller)

    def note(self, name: str, caller: Caller | None, shadows: bool = True) -> None:
        """Report all that decides where a module comes from. Call it while `busy`.

        With `shadows`, that includes the files of the user's that would be taken in its place.
        """
        self._note_uses(name, caller)
        top = name.partition(".")[0]
        if top in _STANDARD_MODULES or top == "__main__":
            return
        for folder in (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)):
            if folder in self.usual_path or origin_of(folder) == PYTHON or folder.endswith(".zip"):
                continue
            stem = os.path.join(folder, top)
            if origin_of(stem) == LIBRARY:
                self._report("package", stem, None, caller)
                if os.path.exists(stem) or os.path.exists(f"{stem}.py"):
                    return
            elif shadows and self._look_in(folder, top, caller):
                return
        kind = "import" if shadows else "loaded"
        self._report(kind, top, None, caller)

    def note_script(self, path: str) -> None:
        """Report a program's main file, which no loader sees. Call it while `busy`."""
        if origin_of(path) == USER and os.path.isfile(path):
            self._compile(SourceFileLoader("__main__", path), "__main__")

    def _wrap_source_loader(self) -> None:
        original_get_code = SourceFileLoader.get_code

        def get_code(loader: Any, name: str) -> Any:
            with busy:
                if origin_of(loader.path) == USER:
                    return self._compile(loader, name)
                # `python -m` runs a module without loading it.
                self._note_library(name, loader.path)
            return original_get_code(loader, name)

        loader_class: Any = SourceFileLoader
        loader_class.get_code = get_code

    def _wrap_import_statement(self) -> None:
        """A module is loaded once, but counts for everyone who imports it."""
        original_import = builtins.__import__

        def tracked_import(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            module = original_import(name, globals, locals, fromlist, level)
            # Native code imports with an empty list, on top of whichever frame has called it.
            if not level and fromlist != [] and _may_be_user_code(sys._getframe().f_back):
                with busy:
                    caller = find_caller()
                    if caller and caller.is_direct:
                        self.note(name, caller)
            absolute_name = getattr(module, "__name__", name) if level else name
            if isinstance(absolute_name, str) and absolute_name.partition(".")[0] in self._user_packages:
                self._note_user_import(absolute_name, fromlist or ())
            return module

        builtins.__import__ = tracked_import

    def _wrap_bootstrap(self, bootstrap: Any) -> None:
        original_load = bootstrap._load_unlocked
        original_import = bootstrap._gcd_import

        def load(spec: Any) -> Any:
            self._before_loading(spec)
            module = original_load(spec)
            self._readers.wrap_module(spec.name, module)
            return module

        def import_module(name: str, package: str | None = None, level: int = 0) -> Any:
            module = original_import(name, package, level)
            with busy:
                if caller := find_caller(importing=True):
                    absolute_name = importlib.util.resolve_name("." * level + name, package)
                    if caller.is_framework:
                        self._note_uses(absolute_name, caller)
                    else:
                        self.note(absolute_name, caller)
            return module

        bootstrap._load_unlocked = load
        bootstrap._gcd_import = import_module

    def _note_user_import(self, name: str, members: Any) -> None:
        """Report `from NAME import MEMBERS` for a module of the user's. The members may be modules too."""
        with busy:
            caller = find_caller(importing=True)
            if caller is None:
                return
            self._note_uses(name, caller)
            for member in members:
                self._note_uses(f"{name}.{member}", caller)

    def _look_in(self, folder: str, name: str, caller: Caller | None) -> bool:
        """Whether the folder has the module. Reports each file that was looked for in vain."""
        stem = os.path.join(os.path.abspath(folder), name)
        for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if os.path.isfile(file):
                return True
            self._report("absent", file, None, caller)
        return False

    def _note_uses(self, name: str, caller: Caller | None) -> None:
        """Report the module and the packages above it, as far as they are the user's."""
        while name:
            if name in self.user_modules:
                self._report("uses", name, None, caller)
            name = name.rpartition(".")[0]

    def _before_loading(self, spec: Any) -> None:
        if not spec.has_location:
            return
        with busy:
            self._note_library(spec.name, spec.origin)
            # A source file is registered as it is compiled. This is for extensions and zip archives.
            if origin_of(spec.origin) == USER and not isinstance(spec.loader, SourceFileLoader):
                self._register(spec.name, getattr(spec.loader, "archive", spec.origin), None)

    def _note_library(self, name: str, path: str) -> None:
        top = name.partition(".")[0]
        if self._every_library and top not in self._reported_libraries and origin_of(path) == LIBRARY:
            self._reported_libraries.add(top)
            self.note(top, None, shadows=False)

    def _compile(self, loader: Any, name: str) -> CodeType:
        # Never from a .pyc, which misses an edit of equal length within a second.
        stamp = self._files.stable_stamp(loader.path)
        code = compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True)
        self._register(name, loader.path, code, stamp)
        return code

    def _register(self, name: str, path: str, code: CodeType | None, stamp: object = None) -> None:
        """Report a module of the user's that is about to run."""
        path = os.path.abspath(path)
        self.user_modules[name] = code
        self._user_packages.add(name.partition(".")[0])
        self._report("uses", name, None, find_caller(importing=True))
        self.compiling = name
        try:
            self._report("code", path, stamp or self._files.stable_stamp(path), None)
            if os.path.basename(path) == f"{name.rpartition('.')[2]}.py":
                # A package of the same name would be taken first.
                self._report("absent", os.path.join(path.removesuffix(".py"), "__init__.py"), None, None)
            self.note(name, None)
        finally:
            self.compiling = None


def _may_be_user_code(frame: FrameType | None) -> bool:
    return frame is not None and (is_evaluated(frame) or origin_of_frame(frame) == USER)
