"""`format: command`: any program, with the staging, records and cache of the other formats."""

from __future__ import annotations

import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from weightsmith.checks.plan import CheckPlan
from weightsmith.errors import CheckError, NeedsModelError, WeightsmithError, listing
from weightsmith.formats.base import Details, Format, Layout, Uses
from weightsmith.formats.command.files import CommandFiles, command_files, neutral_name
from weightsmith.formats.kind_loader import as_its_loader_runs_it, reopened_model, require_opens
from weightsmith.formats.runtime.format import Dynamic, GraphFormat, dynamic_dims, refuse_unknown_dims
from weightsmith.models.kinds.registry import kind_of
from weightsmith.processes import GuardedProcess, ProcessError, describe_exit, last_lines, with_users_threads
from weightsmith.schema.artifact import CAST_KEYS, SELECTION_KEYS, SIGNATURE_KEYS, ArtifactOptions
from weightsmith.schema.base import FilePath, Target, doc
from weightsmith.storage.paths import artifact_files, expand, files_under
from weightsmith.tracking.hooks.commands import SCRIPT_SUFFIXES, is_python

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.models.runner import Runner


class CommandOptions(ArtifactOptions, frozen=True, kw_only=True):
    """The keys of `format: command`."""

    run: Annotated[
        tuple[str, ...], doc("The program and its arguments, with {input} and {output}.", min_length=1)
    ]
    deps: Annotated[
        tuple[FilePath, ...] | None,
        doc("Globs of the files that a script reads; [] says that there are none."),
    ] = None
    load: Annotated[
        Target | str | None,
        doc(
            "A function that opens the artifact, so that its outputs are checked, or `native` for the kind's."
        ),
    ] = None
    dynamic: Annotated[
        Dynamic | None, doc("With load, the named dimensions that it takes at any size. Default: as `from`.")
    ] = None


class CommandFormat(Format[CommandOptions]):
    """Runs a program on a copy of the checkpoint, or of the artifact that `from` names."""

    options_type = CommandOptions
    check_keys = ("load", "dynamic")
    runs_a_program = True
    # It applies none of these. They are listed to skip the general refusal: `validate` has a better remedy.
    honours = frozenset(CAST_KEYS)

    def validate(self) -> None:
        self.refuse_keys(
            (*SELECTION_KEYS, *CAST_KEYS),
            "a command takes a file. Set it on another artifact, and name that in `from`.",
        )
        if self.options.load is None:
            self.refuse_keys((*SIGNATURE_KEYS, "dynamic"), "without `load`, a command's file is never run")
        elif self._is_native:
            if self.job.spec.kind is None or kind_of(self.job.spec).native_suffix is None:
                raise NeedsModelError("`load: native` needs the recipe to have a `kind` with a native format")
            self.refuse_keys(("dynamic",), "the kind's loader gives a model that takes any size")
        elif not (self.job.spec.kind or (self.job.spec.has_model and self.job.spec.runnable)):
            raise NeedsModelError("load needs the recipe to have `model` and `inputs`, to compare with")
        refuse_unknown_dims(self.options.dynamic or False, self.job.spec)
        if len(self.options.run) == 1:
            raise WeightsmithError(
                "run must be a list, never a shell string: [program, '{input}', '{output}']"
            )
        if not self._mentions("{output}"):
            raise WeightsmithError("run needs '{output}', the path that the program must write")
        if self.options.file is None:
            raise WeightsmithError("a command needs `file`, the name of what it writes")

    def layout(self) -> Layout:
        is_graph = self.can_run() and not self._is_native
        return dataclasses.replace(super().layout(), is_graph=is_graph, significant_name=neutral_name)

    def uses(self) -> Uses:
        return Uses(weights=False, source_file=self.parent is None and self._mentions("{input}"))

    def libraries(self) -> tuple[str, ...]:
        return ()

    def check_libraries(self) -> tuple[str, ...]:
        if self._is_native:
            return kind_of(self.job.spec).quantized_libraries
        return ()

    def input_files(self) -> list[str]:
        return list(self.options.deps or ())

    def implied_files(self, root: Path) -> dict[str, Path]:
        """The program, and the scripts among its arguments. Any other file may be one that it writes."""
        program, *arguments = self.options.run
        files = {f"the program {Path(program).name}": self._program(root)}
        for argument in arguments:
            if argument.endswith((".py", *SCRIPT_SUFFIXES)) and os.path.isfile(root / argument):
                files[argument] = root / argument
        return files

    def write(self, materials: Materials, path: Path) -> Details:
        from weightsmith.tracking.tracker import tracker

        with command_files(materials.root, self.job.recipe, self.job.name) as files:
            output_path = files.output(self.job.file)
            input_path = ""
            if self._mentions("{input}"):
                input_path = self._stage_input(materials, files)
            materials.progress(f"running {self.options.run[0]}")
            arguments = [_fill_in(argument, input_path, output_path) for argument in self.options.run[1:]]
            with tracker.command([str(self._program(materials.root)), *arguments], files.at_original):
                self._run(arguments, materials, files)
            # `file` may name a file in a subfolder of the staging folder.
            staging = path.parents[len(Path(self.job.file).parts) - 1]
            files.move_output(staging)
        return {}

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        files = [path]
        if path.is_dir():
            files = [path / name for name in files_under(path)]
        if not sum(file.stat().st_size for file in files if file.is_file()):
            raise CheckError(f"{self.options.run[0]} succeeded, but left {self.job.file} empty")
        if self._is_native and self.options.check.run and not self.job.spec.runnable:
            require_opens(materials, path)
        return {"not_empty": {"files": len(files)}}

    def check_plan(self, materials: Materials, path: Path, details: Details) -> CheckPlan:
        plan = super().check_plan(materials, path, details)
        if self._is_native:
            return as_its_loader_runs_it(plan, materials, path)
        return plan

    def can_run(self) -> bool:
        return self.options.load is not None

    def runner(self, materials: Materials, path: Path, details: Details) -> AbstractContextManager[Runner]:
        if self._is_native:
            return reopened_model(materials, path, materials.kind().reopen)
        from weightsmith.formats.command.loader import loaded
        from weightsmith.formats.runtime.runner import running

        target = self.options.load
        assert target is not None
        return running(materials.model(), lambda: loaded(target, path, materials))

    def dynamic_key(self) -> Dynamic:
        """The value of `dynamic` that is in force: its own, or else its parent's."""
        if self.options.dynamic is not None:
            return self.options.dynamic
        if isinstance(self.parent, CommandFormat | GraphFormat):
            return self.parent.dynamic_key()
        return True

    def dynamic_dims(self) -> list[str] | None:
        if self._is_native:
            return None
        specs = self.job.spec.by_graph().values()
        return [dim for spec in specs for dim in dynamic_dims(self.dynamic_key(), spec)]

    def summary(self, details: Details) -> str:
        if self.can_run():
            return ""
        return "it has no `load`"

    @property
    def _is_native(self) -> bool:
        """Whether the kind's own loader opens the artifact, as it does one of `format: native`."""
        return self.options.load == "native"

    def _stage_input(self, materials: Materials, files: CommandFiles) -> str:
        """Copy the checkpoint or the parent's files, and return the path that {input} stands for."""
        if materials.parent is None or self.job.parent is None:
            from weightsmith.checkpoints.open import checkpoint_files

            source = materials.source_file()
            root = materials.root
            patterns = (*self.input_files(), *(self.job.spec.deps or ()))
            listed = [root / file for pattern in patterns for file in expand(pattern, root)]
            return files.source_input(source, [*checkpoint_files(source), *listed])
        return files.artifact_input(
            materials.parent.path, artifact_files(self.job.parent, materials.parent.path)
        )

    def _run(self, arguments: list[str], materials: Materials, files: CommandFiles) -> None:
        from weightsmith.tracking.programs import tracked_command, tracked_environment

        with tempfile.TemporaryFile() as output:
            code = GuardedProcess(
                tracked_command(self._program(materials.root), arguments),
                cwd=materials.root,
                env=with_users_threads(tracked_environment(files.folder / "bin", files.inputs)),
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
                tail.append(f"A large file is copied beside {{input}} only if `deps` names it: {names}.")
            raise ProcessError("\n  ".join([f"{self.options.run[0]} {describe_exit(code)}", *tail]), code)

    def _mentions(self, placeholder: str) -> bool:
        return any(placeholder in argument for argument in self.options.run)

    def _program(self, root: Path) -> Path:
        """The absolute path of the program that `run` starts with."""
        name = self.options.run[0]
        if "/" in name or os.sep in name:
            program = shutil.which(root / name)
        else:
            # Our own environment's programs come first, so that `python` has the project's packages.
            folders = [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
            program = shutil.which(name, path=os.pathsep.join(folders))
        if program is None:
            raise WeightsmithError(f"run: the program '{name}' is not on PATH, or is not executable")
        return Path(os.path.abspath(program))


def _fill_in(argument: str, input_path: str, output_path: str) -> str:
    """Replace {input} and {output}. Other braces stay, and so does a placeholder inside one of the paths."""
    pieces = [piece.replace("{input}", input_path) for piece in argument.split("{output}")]
    return output_path.join(pieces)
