"""`format: command`: any program, with the staging, records and cache of the other formats."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.formats.base import Details, Format, Uses
from weightsmith.formats.command_files import CommandFiles, command_files, files_of, neutral_name
from weightsmith.formats.runtime.dynamic import Dynamic, dynamic_dims, refuse_unknown_dims
from weightsmith.formats.runtime.format import RuntimeFormat
from weightsmith.processes import GuardedProcess, describe_exit, last_lines, with_users_threads
from weightsmith.schema.artifact import CAST_KEYS, SELECTION_KEYS, SIGNATURE_KEYS, ArtifactOptions
from weightsmith.schema.base import FilePath, Target, doc
from weightsmith.storage.paths import expand, files_under
from weightsmith.tracking.hooks.launches import SCRIPT_SUFFIXES, is_python

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.models.runner import Runner


class CommandOptions(ArtifactOptions, frozen=True, kw_only=True):
    run: Annotated[
        tuple[str, ...], doc("The program and its arguments, with {input} and {output}.", min_length=1)
    ]
    deps: Annotated[
        tuple[FilePath, ...] | None,
        doc("Globs of the files that a script reads; [] says that there are none."),
    ] = None
    load: Annotated[
        Target | str | None, doc("A function that opens the artifact, so that its outputs are checked.")
    ] = None
    dynamic: Annotated[
        Dynamic | None, doc("With load, the named dimensions that it takes at any size. Default: as `from`.")
    ] = None


class CommandFormat(Format[CommandOptions]):
    options_type = CommandOptions
    check_keys = ("load", "dynamic")
    runs_a_program = True

    def validate(self) -> None:
        self.refuse_keys(
            (*SELECTION_KEYS, *CAST_KEYS),
            "a command takes a file. Set it on another artifact, and name that in `from`.",
        )
        if self.options.load is None:
            self.refuse_keys((*SIGNATURE_KEYS, "dynamic"), "without `load`, a command's file is never run")
        elif not (self.job.spec.kind or (self.job.spec.has_model and self.job.spec.runnable)):
            raise WeightsmithError("load needs the recipe to have `model` and `inputs`, to compare with")
        refuse_unknown_dims(self.options.dynamic or False, self.job.spec)
        if len(self.options.run) == 1:
            raise WeightsmithError(
                "run must be a list, never a shell string: [program, '{input}', '{output}']"
            )
        if not self._mentions("{output}"):
            raise WeightsmithError("run needs '{output}', the path that the program must write")
        if self.options.file is None:
            raise WeightsmithError("a command needs `file`, the name of what it writes")

    def input_name(self, name: str) -> str:
        return neutral_name(name)

    def uses(self) -> Uses:
        return Uses(weights=False, source_file=self.parent is None and self._mentions("{input}"))

    def libraries(self) -> tuple[str, ...]:
        return ()

    def input_files(self) -> list[str]:
        return list(self.options.deps or ())

    def implied_files(self, root: Path) -> dict[str, Path]:
        """The program, and the scripts among its arguments. Any other file may be one that it writes."""
        run = self.options.run
        scripts = [argument for argument in run[1:] if argument.endswith((".py", *SCRIPT_SUFFIXES))]
        files = {script: root / script for script in scripts if os.path.isfile(root / script)}
        return {f"the program {Path(self.options.run[0]).name}": self._program(root)} | files

    def write(self, materials: Materials, path: Path) -> Details:
        from weightsmith.tracking.tracker import watch

        with command_files(materials.root, self.job.recipe, self.job.name) as files:
            places = {"{output}": files.output(self.job.file)}
            if self._mentions("{input}"):
                places["{input}"] = self._stage_input(materials, files)
            materials.progress(f"running {self.options.run[0]}")
            arguments = [_filled(argument, places) for argument in self.options.run[1:]]
            with watch.command([str(self._program(materials.root)), *arguments], files.at_original):
                self._run(arguments, materials, files)
            files.move_output(path.parents[len(Path(self.job.file).parts) - 1])
        return {}

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        files = [path / name for name in files_under(path)] if path.is_dir() else [path]
        if not sum(file.stat().st_size for file in files if file.is_file()):
            raise CheckError(f"{self.options.run[0]} succeeded, but left {self.job.file} empty")
        return {"not_empty": {"files": len(files)}}

    def can_run(self) -> bool:
        return self.options.load is not None

    def is_graph(self) -> bool:
        return self.can_run()

    @contextmanager
    def runner(self, materials: Materials, path: Path, details: Details) -> Iterator[Runner]:
        from weightsmith.formats.command_loading import loaded
        from weightsmith.formats.runtime.runner import running

        target = self.options.load
        assert target is not None
        with running(materials.model(), lambda: loaded(target, path, materials)) as run:
            yield run

    def dynamic_key(self) -> Dynamic:
        if self.options.dynamic is not None:
            return self.options.dynamic
        return self.parent.dynamic_key() if isinstance(self.parent, CommandFormat | RuntimeFormat) else True

    def checked_dims(self, details: Details) -> list[str]:
        specs = self.job.spec.by_graph().values()
        return [dim for spec in specs for dim in dynamic_dims(self.dynamic_key(), spec)]

    def summary(self, details: Details) -> str:
        return "" if self.can_run() else "not run, since it has no `load`"

    def _stage_input(self, materials: Materials, files: CommandFiles) -> str:
        if materials.parent is None or self.job.parent is None:
            from weightsmith.checkpoints.open import checkpoint_files

            source, root = materials.source_file(), materials.root
            patterns = (*self.input_files(), *(self.job.spec.deps or ()))
            listed = [root / file for pattern in patterns for file in expand(pattern, root)]
            return files.source_input(source, [*checkpoint_files(source), *listed])
        return files.artifact_input(materials.parent.path, files_of(self.job.parent, materials.parent.path))

    def _run(self, arguments: list[str], materials: Materials, files: CommandFiles) -> None:
        from weightsmith.tracking.programs import watched_command, watched_environment

        with tempfile.TemporaryFile() as output:
            code = GuardedProcess(
                watched_command(self._program(materials.root), arguments),
                cwd=materials.root,
                env=with_users_threads(watched_environment(files.folder / "bin", files.inputs)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            ).wait()
            output.seek(0)
            shutil.copyfileobj(output, sys.stderr.buffer)
            tail = last_lines(output)
        if code:
            if files.left_out and not is_python(str(self._program(materials.root))):
                names = listing(files.left_out, 3)
                tail.append(f"What is large stands beside {{input}} only if `deps` names it: {names}.")
            raise WeightsmithError("\n  ".join([f"{self.options.run[0]} {describe_exit(code)}", *tail]))

    def _mentions(self, placeholder: str) -> bool:
        return any(placeholder in argument for argument in self.options.run)

    def _program(self, root: Path) -> Path:
        name = self.options.run[0]
        # Our own environment's programs come first, so that `python` has the project's packages.
        folders = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
        found = (
            shutil.which(root / name) if "/" in name or os.sep in name else shutil.which(name, path=folders)
        )
        if found is None:
            raise WeightsmithError(f"run: the program '{name}' is not on PATH, or is not executable")
        return Path(os.path.abspath(found))


def _filled(argument: str, places: dict[str, str]) -> str:
    """Only the two placeholders are special, and a path that holds one stays as it is."""
    pieces = (piece.replace("{input}", places.get("{input}", "")) for piece in argument.split("{output}"))
    return places["{output}"].join(pieces)
