"""Reports the environment variables that are read, as `env` events. `NAME_*` stands for a prefix."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any

from .callers import Caller, Report, find_caller, module_of, origin_of_frame
from .imports import ImportHooks
from .origins import PYTHON, busy


class _Copying(threading.local):
    # The variables that a copy of the whole environment has yet to fetch, the next one last.
    names: list[str] | None = None


class VariableHooks:
    def __init__(self, report: Report, imports: ImportHooks) -> None:
        self._report, self._imports = report, imports

    def install(self) -> None:
        hooks, copying = self, _Copying()

        class WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
            def __getitem__(self, key: str) -> Any:
                if copying.names and copying.names[-1] == key:
                    copying.names.pop()
                elif isinstance(key, str):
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
            if caller := find_caller():
                for each in self._spelt_out(caller) if name is None else [name]:
                    if not _is_readers_own(each, caller):
                        self._report("env", each, None, caller)

    def _spelt_out(self, caller: Caller) -> set[str]:
        """A copy of the environment doesn't say what is needed, but the module that takes it does."""
        if caller.frame is None or caller.is_framework or "subprocess" in map(module_of, caller.between):
            return set()
        code = self._imports.modules.get(module_of(caller.frame)) or caller.frame.f_code
        names = (text for text in _texts_in(code) if re.fullmatch("[A-Z][A-Z0-9_]*", text))
        return {f"{name}*" if name.endswith("_") else name for name in names}


def _is_readers_own(name: str, caller: Caller) -> bool:
    """Whether Python or a framework looks up a setting of its own: its code holds the name."""
    frames = [each for each in caller.between if caller.is_framework or origin_of_frame(each) == PYTHON]
    return any(
        name in _texts_in(each.f_code) or name in _texts_in(tuple(each.f_globals.values())) for each in frames
    )


def _texts_in(constant: object) -> Iterator[str]:
    if type(constant) is str:
        yield constant
    elif type(constant) is CodeType:
        yield from _texts_in(constant.co_consts)
    elif type(constant) is tuple or type(constant) is frozenset:
        for item in constant:
            yield from _texts_in(item)
