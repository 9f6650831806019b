"""`format: bundle`: a folder of other artifacts' files and the project's own, under names of your choice."""

from __future__ import annotations

import glob
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.formats.base import Details, Format, Uses
from weightsmith.schema.artifact import SELECTION_KEYS, SIGNATURE_KEYS, ArtifactOptions
from weightsmith.schema.base import doc
from weightsmith.storage.digests import digest_file, digest_json
from weightsmith.storage.paths import expand, files_under, stays_inside
from weightsmith.storage.store import copy_file
from weightsmith.units import counted

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials, Member

_PROJECT = "./"


class BundleOptions(ArtifactOptions, frozen=True, kw_only=True):
    files: Annotated[dict[str, str], doc("For each path in the folder: ARTIFACT, ARTIFACT/GLOB or ./PATH.")]


class BundleFormat(Format[BundleOptions]):
    options_type = BundleOptions
    honours = frozenset()
    is_renamable = True

    def validate(self) -> None:
        self.refuse_keys(
            ("from", *SELECTION_KEYS, *SIGNATURE_KEYS),
            "a bundle only gathers files. Set it on another artifact, and name that in `files`.",
        )
        if not self.options.files:
            raise WeightsmithError("files is empty. Add an entry, such as {model.onnx: onnx}")
        for target, source in self.options.files.items():
            if target.rstrip("/") != "." and not stays_inside(target.removeprefix(_PROJECT).rstrip("/")):
                raise WeightsmithError(f"files: '{target}' must be a path inside the bundle, with no '..'")
            if not source.startswith(_PROJECT) and ".." in PurePosixPath(source).parts:
                raise WeightsmithError(
                    f"files: '{source}' leaves its artifact. Write a project's file as ./PATH"
                )

    def member_names(self) -> list[str]:
        sources = (source for source in self.options.files.values() if not source.startswith(_PROJECT))
        return list(dict.fromkeys(source.partition("/")[0] for source in sources))

    def uses(self) -> Uses:
        return Uses(weights=False)

    def libraries(self) -> tuple[str, ...]:
        return ()

    def input_files(self) -> list[str]:
        sources = self.options.files.values()
        return [source.removeprefix(_PROJECT) for source in sources if source.startswith(_PROJECT)]

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        """Only the files that it takes count. The project's own are facts already."""
        digests = _digests(materials)
        taken = {
            f"its {name}": digests[file] for name, file in self._layout(materials).items() if file in digests
        }
        return taken | {"a warning": digest_json([each.warnings for each in materials.members.values()])}

    def write(self, materials: Materials, path: Path) -> Details:
        layout = self._layout(materials)
        for name, file in layout.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            copy_file(file, path / name)
        return {"files": len(layout)}

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        layout, digests = self._layout(materials), _digests(materials)
        if odd := sorted(set(files_under(path)) ^ layout.keys()):
            raise CheckError(f"its files are not those that `files` names: {listing(odd)}")
        for name, file in layout.items():
            if digest_file(path / name) != (digests.get(file) or digest_file(file)):
                raise CheckError(f"{name} is not the file that it should be a copy of")
        # Whoever gets only the bundle should see them too.
        for name, member in materials.members.items():
            for warning in member.warnings:
                materials.warn(warning["code"], f"of '{name}': {warning['message']}")
        return {"copies": {"files": len(layout)}}

    def summary(self, details: Details) -> str:
        return counted(details["files"], "file")

    def _layout(self, materials: Materials) -> dict[str, Path]:
        """Each path in the bundle, with the file that it is a copy of."""
        layout: dict[PurePosixPath, tuple[str, Path]] = {}
        for target, source in self.options.files.items():
            if source.startswith(_PROJECT):
                found = _placed(target, materials.root, source.removeprefix(_PROJECT), None)
            else:
                name, _, pattern = source.partition("/")
                found = _of_member(target, materials.members[name], name, pattern)
            for name, file in found.items():
                # Some file systems ignore letter case.
                if layout.setdefault(PurePosixPath(name.casefold()), (name, file))[1] != file:
                    raise WeightsmithError(f"files: two different files would both be '{name}'")
        if both := [layout[parent][0] for name in layout for parent in name.parents if parent in layout]:
            raise WeightsmithError(f"files: '{both[0]}' would be both a file and a folder")
        return dict(sorted(layout.values()))


def _digests(materials: Materials) -> dict[Path, str]:
    return {file: digest for member in materials.members.values() for file, digest in member.files.items()}


def _of_member(target: str, member: Member, name: str, pattern: str) -> dict[str, Path]:
    is_folder = member.path not in member.files
    folder = member.path if is_folder else member.path.parent
    found = _placed(target, folder, pattern or ("." if is_folder else member.path.name), member)
    if not found:
        there = listing(
            (file.relative_to(folder).as_posix() for file in member.files if folder in file.parents), 12
        )
        raise WeightsmithError(f"files: '{name}/{pattern}' matches no file of '{name}', which has: {there}")
    # A data file or a shard is found by its name, which the file that it belongs to holds.
    for placed, file in list(found.items()):
        for other in member.files.keys() - found.values():
            belongs = other.name.startswith(f"{file.name}.") if pattern else not is_folder
            if belongs and other.parent == file.parent:
                found[PurePosixPath(placed).with_name(other.name).as_posix()] = other
    return found


def _placed(target: str, folder: Path, pattern: str, member: Member | None) -> dict[str, Path]:
    """One file becomes `target`, unless that ends in a slash. A folder or a glob goes into `target`."""
    names = [name for name in expand(pattern, folder) if member is None or folder / name in member.files]
    if (folder / pattern).is_file():
        into = target.endswith("/") or target == "."
        path = PurePosixPath(target, PurePosixPath(pattern).name if into else "")
        return {path.as_posix(): folder / name for name in names}
    is_fixed = (folder / pattern).is_dir()
    fixed = PurePosixPath(
        *takewhile(lambda part: is_fixed or not glob.has_magic(part), PurePosixPath(pattern).parts)
    )
    return {
        PurePosixPath(target, PurePosixPath(name).relative_to(fixed)).as_posix(): folder / name
        for name in names
    }
