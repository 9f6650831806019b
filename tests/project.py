"""A throwaway project, driven as a user drives it: through real doit and weightsmith processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import yaml

REPOSITORY = Path(__file__).parents[1]
DODO = (REPOSITORY / "dodo.py").read_text()


@dataclass
class Run:
    code: int
    output: str

    @property
    def outcomes(self):
        """Each task that has a line, with its first word: built, restored, checked or failed."""
        lines = re.findall(r"^(built|restored|checked|failed) +(\S+:\S+)", self.output, re.MULTILINE)
        return {task: outcome for outcome, task in lines}


class Project:
    def __init__(self, root):
        self.root = Path(root)
        self.write("dodo.py", DODO)

    def __truediv__(self, name):
        return self.root / name

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def recipe(self, name, recipe):
        """Write recipes/NAME.yaml from text or a dict."""
        text = recipe if isinstance(recipe, str) else yaml.safe_dump(recipe, sort_keys=False)
        return self.write(f"recipes/{name}.yaml", text)

    def copy_examples(self, *recipes):
        """Bring in the repository's examples/, conf/ and the named recipes."""
        for folder in ("examples", "conf"):
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(REPOSITORY / folder, self.root / folder, ignore=ignore, dirs_exist_ok=True)
        for name in recipes:
            self.recipe(name, (REPOSITORY / "recipes" / f"{name}.yaml").read_text())

    def install(self, folder, name, formats, group="weightsmith.formats"):
        """Leave in a folder what installing a package of formats would. Put it on PYTHONPATH to use them."""
        info = self.root / folder / f"{name.replace('-', '_')}-1.0.dist-info"
        points = "".join(f"{key} = {location}\n" for key, location in formats.items())
        self.write(info / "METADATA", f"Name: {name}\nVersion: 1.0\n")
        self.write(info / "entry_points.txt", f"[{group}]\n{points}")

    def doit(self, *arguments, **options):
        return self.run("doit", *arguments, **options)

    def weightsmith(self, *arguments, **options):
        return self.run("weightsmith", *arguments, **options)

    def run(self, program, *arguments, ok=True, env=None, cwd=None):
        """Run to the end. `ok=False` expects a failure without a traceback; `ok=None` expects nothing."""
        process = self.start(program, *arguments, env=env, cwd=cwd)
        try:
            output, _ = process.communicate(timeout=600)
        finally:
            process.kill()
        if ok is not None:
            assert (process.returncode == 0) == ok, output
            assert "Traceback" not in output, output
        return Run(process.returncode, output)

    def start(self, program, *arguments, env=None, cwd=None, **options):
        return subprocess.Popen(
            [shutil.which(program, path=Path(sys.executable).parent), *map(str, arguments)],
            cwd=cwd or self.root,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            # A test run that a shell put in the background ignores Ctrl-C, and so would its children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )

    def manifest(self, task):
        recipe, name = task.split(":")
        return json.loads((self.root / "artifacts" / recipe / f"{name}.manifest.json").read_text())

    def append(self, name, text):
        self.write(name, (self.root / name).read_text(encoding="utf-8") + textwrap.dedent(text))

    def written(self):
        """When each file under artifacts/ was written, and as which inode: a rewrite changes it."""
        stats = {name: (self.root / "artifacts" / name).stat() for name in self.artifacts()}
        return {name: (status.st_mtime_ns, status.st_ino) for name, status in stats.items()}

    def artifacts(self):
        """The bytes of every file under artifacts/, by relative path."""
        folder = self.root / "artifacts"
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
