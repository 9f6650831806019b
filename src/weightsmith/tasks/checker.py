"""doit's check of `file_dep`: its usual one for the user's tasks, and none for ours."""

import os
from typing import Any

from doit.dependency import MD5Checker

from weightsmith.storage.digests import digest_json
from weightsmith.storage.paths import expand
from weightsmith.storage.stamps import stamp


class RecordedPath(str):
    """A dependency that our own records watch. doit uses it to order tasks, and must not hash it."""


class Checker(MD5Checker):  # type: ignore[misc]
    """A user's task may also depend on a folder, since some artifacts are folders."""

    def info(self, file_path: str) -> Any:
        return None if isinstance(file_path, RecordedPath) else os.stat(file_path)

    def check_modified(self, file_path: str, file_stat: Any, state: Any) -> bool:
        if isinstance(file_path, RecordedPath):
            return False
        if os.path.isdir(file_path) or isinstance(state, str):
            return bool(state != _folder_state(file_path))
        return bool(super().check_modified(file_path, file_stat, state))

    def get_state(self, dep: str, current_state: Any) -> Any:
        if isinstance(dep, RecordedPath):
            return 1
        if os.path.isdir(dep):
            return _folder_state(dep)
        return super().get_state(dep, None if isinstance(current_state, str) else current_state)


def _folder_state(folder: str) -> str:
    from pathlib import Path

    return digest_json([(file, stamp(file)) for file in expand(folder, Path())])
