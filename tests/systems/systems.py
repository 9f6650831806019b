"""Projects on other systems: on Linux under stand_in/, and with Windows's own Python under Wine."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.project import Project

# scripts/test-wine sets it to a python.exe that has Weightsmith.
WINE_PYTHON = os.environ.get("WINE_PYTHON")
WINDOWS = ["wine"] if WINE_PYTHON else ["windows"]
SYSTEMS = ["wine"] if WINE_PYTHON else ["macos", "windows"]

_PROGRAMS = {
    "python": [],
    "doit": ["-m", "doit"],
    "weightsmith": ["-c", "import sys; from weightsmith.cli.main import main; sys.exit(main())"],
}


class SystemProject(Project):
    """A project whose processes all run on `linux`, `macos`, `windows` or `wine`."""

    def __init__(self, folder, system):
        self.system = system
        self._log = folder / "calls.log"
        self._environment = {}
        for name in ("project", "tmp"):
            (folder / "private" / name).mkdir(parents=True)
        if system in ("macos", "windows"):
            path = [str(Path(__file__).with_name("stand_in")), os.environ.get("PYTHONPATH")]
            self._environment["PYTHONPATH"] = os.pathsep.join(filter(None, path))
            self._environment |= {"STAND_IN": system, "STAND_IN_LOG": str(self._log)}
        if system == "windows":
            self._environment["PYTHONIOENCODING"] = "cp1252"
        if system == "macos":
            # There /tmp and /var are links into /private.
            (folder / "var").symlink_to("private")
            self._environment["TMPDIR"] = str(folder / "var/tmp")
        super().__init__(folder / ("var" if system == "macos" else "private") / "project/modèle 1")

    def start(self, program, *arguments, env=None, cwd=None, **options):
        python = ["wine", WINE_PYTHON] if self.system == "wine" else [sys.executable]
        return subprocess.Popen(
            [*python, *_PROGRAMS[program], *map(str, arguments)],
            cwd=cwd or self.root,
            env={**os.environ, **self._environment, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="cp1252" if self.system in ("windows", "wine") else "utf-8",
            errors="replace",
            **options,
        )

    def python(self, code):
        """Run a script that must succeed, and return what it prints."""
        self.write("script.py", textwrap.dedent(code))
        return self.run("python", "script.py").output

    def calls(self):
        """The calls that only this system has, as its stand-in has seen them."""
        return set(self._log.read_text().splitlines()) if self._log.exists() else set()
