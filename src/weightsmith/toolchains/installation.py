"""Where a Python keeps its packages. With that, its versions can be read without starting it."""

import contextlib
import os
from typing import NamedTuple

from weightsmith.storage.libraries import versions_in


class Installation(NamedTuple):
    """What a Python says about itself: its version, `sys.executable`, `sys.prefix` and import path."""

    python_version: str
    executable: str
    prefix: str
    path: list[str]

    def versions(self) -> dict[str, str | None]:
        """The present version of each of its distributions, and of `python`."""
        return versions_in(self.path) | {"python": self.python_version}

    def deciding_files(self) -> list[str]:
        """The files that decide this installation. It need not be queried again until one of them changes."""
        files = [self.executable, os.path.join(self.prefix, "pyvenv.cfg")]
        for folder in self.path:
            with contextlib.suppress(OSError):
                files += [os.path.join(folder, name) for name in os.listdir(folder) if name.endswith(".pth")]
        return files
