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


class _CopyInProgress(threading.local):
    # The variables that a copy of the whole environment has yet to fetch, the next one last.
    remaining: list[str] | None = None


class VariableHooks:
    """Sees lookups in `os.environ`, by giving it a subclass of its own class."""

    def __init__(self, report: Report, imports: ImportHooks) -> None:
        self._report = report
        self._imports = imports

    def install(self) -> None:
        """Report the variables that are read from now on."""
        hooks = self
        copy = _CopyInProgress()

        class TrackedEnvironment(type(os.environ)):  # type: ignore[misc]
            def __getitem__(self, key: str) -> Any:
                if copy.remaining and copy.remaining[-1] == key:
                    copy.remaining.pop()
                elif isinstance(key, str):
                    hooks._note(key)
                return super().__getitem__(key)

            def __iter__(self) -> Iterator[str]:
                names = list(super().__iter__())
                hooks._note(None)
                copy.remaining = names[::-1]
                return iter(names)

        os.environ.__class__ = TrackedEnvironment

    def _note(self, name: str | None) -> None:
        """`name` is None for a pass over the whole environment."""
        if busy.depth:
            return
        with busy:
            caller = find_caller()
            if caller is None:
                return
            variables = self._names_spelt_out_by(caller) if name is None else {name}
            for variable in variables:
                if not _is_library_setting(variable, caller):
                    self._report("env", variable, None, caller)

    def _names_spelt_out_by(self, caller: Caller) -> set[str]:
        """The variables that the caller's module names, since a copy of the environment doesn't tell."""
        if caller.frame is None or caller.is_framework or "subprocess" in map(module_of, caller.between):
            return set()
        code = self._imports.user_modules.get(module_of(caller.frame)) or caller.frame.f_code
        names = set()
        for text in _strings_in(code):
            if not re.fullmatch("[A-Z][A-Z0-9_]*", text):
                continue
            if text.endswith("_"):
                text += "*"
            names.add(text)
        return names


def _is_library_setting(name: str, caller: Caller) -> bool:
    """Whether Python or a framework looks up a setting of its own: its code holds the name."""
    for frame in caller.between:
        if not caller.is_framework and origin_of_frame(frame) != PYTHON:
            continue
        if name in _strings_in(frame.f_code) or name in _strings_in(tuple(frame.f_globals.values())):
            return True
    return False


def _strings_in(constant: object) -> Iterator[str]:
    if type(constant) is str:
        yield constant
    elif type(constant) is CodeType:
        yield from _strings_in(constant.co_consts)
    elif type(constant) is tuple or type(constant) is frozenset:
        for item in constant:
            yield from _strings_in(item)
