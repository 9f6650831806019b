"""Reports the environment variables that are read, as `env` events. `NAME_*` stands for a prefix."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from typing import Any

from .callers import Caller, Report, find_caller, module_of
from .imports import ImportHooks, nested
from .origins import busy

# They describe the machine or the terminal. They count only where the user's code asks for one by name.
_OF_THE_MACHINE = (
    r"(?i)(PATH|PATHEXT|HOME.*|USER.*|LOGNAME|LNAME|PWD|SHELL|COMSPEC|SYSTEMROOT|(LOCAL)?APPDATA|TE?MP(DIR)?|TZ"
    r"|LANG.*|LC_.*|.*TERM|COLUMNS|LINES|.*_COLORS?|TTY_.*|JUPYTER_.*|DISPLAY|CI|XDG_.*|LD_.*|PYTHON.*|_.*"
    r"|.*_PROXY|SSL.*|.*_CA_BUNDLE|NETRC|AWS_.*|.*_TOKEN|.*_NUM_THREADS|CUDA_.*|SLURM_.*|WEIGHTSMITH_.*)"
)
_LOOKUPS = {"get", "getenv", "__contains__", "setdefault", "pop"}


class _Copying(threading.local):
    # The variables that a copy of the whole environment has yet to fetch, the next one last.
    names: list[str] | None = None


class VariableHooks:
    def __init__(self, report: Report, imports: ImportHooks, without_user: bool) -> None:
        """With `without_user`, reads count even if none of the user's code is running."""
        self._report, self._imports, self._without_user = report, imports, without_user

    def install(self) -> None:
        hooks, copying = self, _Copying()

        class WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
            def __getitem__(self, key: str) -> Any:
                if copying.names and copying.names[-1] == key:
                    copying.names.pop()
                else:
                    hooks._note(key)
                return super().__getitem__(key)

            def __iter__(self) -> Iterator[str]:
                names = list(super().__iter__())
                hooks._note(None)
                copying.names = names[::-1]
                return iter(names)

        os.environ.__class__ = WatchedEnvironment

    def _note(self, name: str | None) -> None:
        if busy.depth:
            return
        with busy:
            caller = find_caller()
            if caller is None or caller.is_framework or not (caller.frame or self._without_user):
                return
            by_name = caller.is_direct and all(each.f_code.co_name in _LOOKUPS for each in caller.between)
            for each in self._spelt_out(caller) if name is None else [name]:
                if (name and by_name) or not re.fullmatch(_OF_THE_MACHINE, each):
                    self._report("env", each, None, caller)

    def _spelt_out(self, caller: Caller) -> set[str]:
        """A copy of the environment doesn't say what is needed, but the module that takes it does."""
        if caller.frame is None or any(module_of(each) == "subprocess" for each in caller.between):
            return set()
        code = self._imports.modules.get(module_of(caller.frame)) or caller.frame.f_code
        texts = {each for part in nested(code) for each in part.co_consts if isinstance(each, str)}
        names = (text for text in texts if re.fullmatch("[A-Z][A-Z0-9_]*", text))
        return {f"{name}*" if name.endswith("_") else name for name in names}
