"""`format: bundle`: a folder of other artifacts' files and the project's own, under names of your choice."""

from __future__ import annotations

import dataclasses
import glob
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated

from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.findings import Finding, Severity
from weightsmith.formats.base import Details, Format, Layout, Uses
from weightsmith.formats.onnx.data_names import CONFIG, config_declaring, fetched_name, graph_naming
from weightsmith.schema.artifact import SELECTION_KEYS, SIGNATURE_KEYS, ArtifactOptions
from weightsmith.schema.base import doc
from weightsmith.storage.digests import digest_file, digest_json
from weightsmith.storage.paths import expand, files_under, stays_inside
from weightsmith.storage.store import copy_file
from weightsmith.text import counted

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials, Member

# A source that starts with this is a file of the project. Any other starts with an artifact's name.
_PROJECT = "./"


class BundleOptions(ArtifactOptions, frozen=True, kw_only=True):
    """The keys of `format: bundle`."""

    files: Annotated[dict[str, str], doc("For each path in the folder: ARTIFACT, ARTIFACT/GLOB or ./PATH.")]


class BundleFormat(Format[BundleOptions]):
    """Copies files into one folder. The artifacts that it takes files from are its members."""

    options_type = BundleOptions
    is_renamable = True

    def validate(self) -> None:
        self.refuse_keys(
            ("from", *SELECTION_KEYS, *SIGNATURE_KEYS),
            "a bundle only gathers files. Set it on another artifact, and name that in `files`.",
        )
        if not self.options.files:
            raise WeightsmithError("files is empty. Add an entry, such as {model.onnx: onnx}")
        for target, source in self.options.files.items():
            is_top_folder = target.rstrip("/") == "."
            if not is_top_folder and not stays_inside(target.removeprefix(_PROJECT).rstrip("/")):
                raise WeightsmithError(f"files: '{target}' must be a path inside the bundle, with no '..'")
            if not source.startswith(_PROJECT) and ".." in PurePosixPath(source).parts:
                raise WeightsmithError(
                    f"files: '{source}' leaves its artifact. Write a project's file as ./PATH"
                )

    def layout(self) -> Layout:
        sources = (source for source in self.options.files.values() if not source.startswith(_PROJECT))
        members = dict.fromkeys(source.partition("/")[0] for source in sources)
        return dataclasses.replace(super().layout(), members=tuple(members))

    def uses(self) -> Uses:
        return Uses(weights=False)

    def libraries(self) -> tuple[str, ...]:
        return ()

    def input_files(self) -> list[str]:
        sources = self.options.files.values()
        return [source.removeprefix(_PROJECT) for source in sources if source.startswith(_PROJECT)]

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        """Digests of the members' files that it takes. The project's own files are in `input_files`."""
        digests = _member_digests(materials)
        # The keys appear in the reason for a rebuild, as in "its model.onnx changed".
        fingerprint = {}
        for name, file in self._sources(materials).items():
            if file in digests:
                fingerprint[f"its {name}"] = digests[file]
        warnings = [list(map(str, member.warnings)) for member in materials.members.values()]
        fingerprint["a warning"] = digest_json(warnings)
        return fingerprint

    def write(self, materials: Materials, path: Path) -> Details:
        sources = self._sources(materials)
        adapted = _adapted_files(sources, materials)
        for name, file in sources.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            if name in adapted:
                (path / name).write_bytes(adapted[name])
            else:
                copy_file(file, path / name)
        return {"files": len(sources)}

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        sources = self._sources(materials)
        missing_or_extra = sorted(set(files_under(path)) ^ sources.keys())
        if missing_or_extra:
            raise CheckError(f"its files are not those that `files` names: {listing(missing_or_extra)}")
        digests = _member_digests(materials)
        adapted = _adapted_files(sources, materials)
        for name, file in sources.items():
            if name in adapted:
                is_right = (path / name).read_bytes() == adapted[name]
            else:
                is_right = digest_file(path / name) == (digests.get(file) or digest_file(file))
            if not is_right:
                raise CheckError(f"{name} is not the file that it should be a copy of")
        # Whoever gets only the bundle should see its members' warnings too.
        for name, member in materials.members.items():
            for warning in member.warnings:
                materials.report(Finding(warning.code, f"of '{name}': {warning.message}", Severity.WARNING))
        return {"copies": {"files": len(sources)}}

    def summary(self, details: Details) -> str:
        return counted(details["files"], "file")

    def _sources(self, materials: Materials) -> dict[str, Path]:
        """Each path in the bundle, with the file that it is a copy of."""
        # Keyed by the path in lower case, because some file systems ignore letter case.
        entries: dict[PurePosixPath, tuple[str, Path]] = {}
        for target, source in self.options.files.items():
            for name, file in _files_of_entry(target, source, materials).items():
                first_name, first_file = entries.setdefault(PurePosixPath(name.casefold()), (name, file))
                if first_file != file:
                    raise _clash(name)
                if first_name != name:
                    raise WeightsmithError(
                        f"files: '{first_name}' and '{name}' differ only in letter case, "
                        "which some file systems ignore. Keep one of them."
                    )
        for path in entries:
            for folder in path.parents:
                if folder in entries:
                    name, _ = entries[folder]
                    raise WeightsmithError(f"files: '{name}' would be both a file and a folder")
        return dict(sorted(entries.values()))


def _clash(name: str) -> WeightsmithError:
    return WeightsmithError(f"files: two different files would both be '{name}'")


def _member_digests(materials: Materials) -> dict[Path, str]:
    return {file: digest for member in materials.members.values() for file, digest in member.files.items()}


def _adapted_files(sources: dict[str, Path], materials: Materials) -> dict[str, bytes]:
    """The new contents of the members' files that name an ONNX data file, where the bundle changes that."""
    of_members = _member_digests(materials)
    adapted = {}
    for name, file in sources.items():
        if file not in of_members:
            continue
        path = PurePosixPath(name)
        if path.name != file.name and _fetched_data_file(file) in of_members:
            adapted[name] = graph_naming(file, fetched_name(path.name))
        elif path.name == CONFIG:
            beside = [other for other in sources if PurePosixPath(other).is_relative_to(path.parent)]
            if content := config_declaring(file, beside):
                adapted[name] = content
    return adapted


def _fetched_data_file(graph: Path) -> Path | None:
    """Where an ONNX file of a library's folder would have its data file."""
    if graph.suffix != ".onnx":
        return None
    return graph.with_name(fetched_name(graph.name))


def _files_of_entry(target: str, source: str, materials: Materials) -> dict[str, Path]:
    """The files that one entry of `files` selects, by their paths in the bundle."""
    if source.startswith(_PROJECT):
        return _place_files(target, materials.root, source.removeprefix(_PROJECT), None)
    name, _, pattern = source.partition("/")
    return _member_files(target, materials.members[name], name, pattern)


def _member_files(target: str, member: Member, name: str, pattern: str) -> dict[str, Path]:
    """The member's files that match the pattern, or all of them without one, by their paths in the bundle."""
    is_single_file = member.path in member.files
    if is_single_file:
        folder = member.path.parent
        placed = _place_files(target, folder, pattern or member.path.name, member)
    else:
        folder = member.path
        placed = _place_files(target, folder, pattern or ".", member)
    if not placed:
        names = [file.relative_to(folder).as_posix() for file in member.files if folder in file.parents]
        raise WeightsmithError(
            f"files: '{name}/{pattern}' matches no file of '{name}', which has: {listing(names, 12)}"
        )

    # A file refers to its data files and shards by name, so they go beside it and keep their names.
    for path, file in list(placed.items()):
        # Only this one follows its graph's new name, since the libraries find it by that.
        data_file = _fetched_data_file(file)
        if (
            data_file
            and data_file in member.files
            and placed.setdefault(fetched_name(path), data_file) != data_file
        ):
            raise _clash(fetched_name(path))
        for other in member.files.keys() - placed.values():
            # Without a pattern, a single file takes all its side files. With one, FILE takes FILE.*.
            belongs_to_file = other.name.startswith(f"{file.name}.") if pattern else is_single_file
            if belongs_to_file and other.parent == file.parent:
                beside = PurePosixPath(path).with_name(other.name).as_posix()
                if placed.setdefault(beside, other) != other:
                    raise _clash(beside)
    return placed


def _place_files(target: str, folder: Path, pattern: str, member: Member | None) -> dict[str, Path]:
    """The files in `folder` that match the pattern, by their paths in the bundle.

    One file becomes `target`, unless that ends in a slash. A folder or a glob goes into `target`.
    """
    names = [name for name in expand(pattern, folder) if member is None or folder / name in member.files]
    if (folder / pattern).is_file():
        path = PurePosixPath(target)
        if target.endswith("/") or target == ".":
            path /= PurePosixPath(pattern).name
        return {path.as_posix(): folder / name for name in names}

    # The files keep their paths below the folder, or below the part of a glob that has no wildcard.
    base = PurePosixPath(pattern)
    if not (folder / pattern).is_dir():
        base = PurePosixPath(*takewhile(lambda part: not glob.has_magic(part), base.parts))
    below = {name: PurePosixPath(name).relative_to(base) for name in names}
    # A project's hidden files, such as .env or .git, may hold secrets. As in a shell, a pattern must ask.
    if member is None and not _has_hidden_part(PurePosixPath(pattern).relative_to(base)):
        below = {name: path for name, path in below.items() if not _has_hidden_part(path)}
        if not below:
            raise WeightsmithError(f"files: './{pattern}' has only hidden files. Name each by itself.")
    return {PurePosixPath(target, path).as_posix(): folder / name for name, path in below.items()}


def _has_hidden_part(path: PurePosixPath) -> bool:
    return any(part.startswith(".") for part in path.parts)
