"""One artifact without a project: staged beside its destination, checked, and then moved into place."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from weightsmith.checks.warnings import describe, warnings_in
from weightsmith.engine.activity import Activity
from weightsmith.engine.convert_destination import Destination
from weightsmith.engine.convert_job import conversion_job
from weightsmith.engine.entry import Entry
from weightsmith.engine.publish.manifest import describe_files, manifest_bytes, read_manifest
from weightsmith.engine.run.execute import JobOutput, execute
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.opening import OpenSource
from weightsmith.errors import CheckError, WeightsmithError, nearest
from weightsmith.formats.base import Details, Format
from weightsmith.formats.materials import Materials
from weightsmith.formats.registry import format_of
from weightsmith.schema.job import MANIFEST_SUFFIX
from weightsmith.schema.source import Source, is_url
from weightsmith.storage.libraries import library_version
from weightsmith.storage.ownership import temporary_path
from weightsmith.storage.paths import files_under
from weightsmith.tensors.digests import tensor_digests, weights_digest


@dataclass(frozen=True)
class Conversion:
    # The file or folder that a consumer opens.
    path: Path
    size: int
    source_size: int
    details: Details
    summary: str
    # What someone should know about weights from this kind of checkpoint.
    notes: list[str]
    # Each with its code.
    warnings: list[str]


def convert(
    source: str,
    destination: Path,
    settings: Sequence[str] = (),
    manifest: bool = False,
    activity: Activity | None = None,
    force: bool = False,
) -> Conversion:
    """`settings` are KEY=VALUE overrides of the artifact's keys and of `source.*`.

    A manifest of ours that stands beside the destination already is renewed, so that it stays true.
    With `force`, files are replaced that would otherwise be protected.
    """
    activity = activity or Activity()
    job = conversion_job(source, destination, settings)
    assert isinstance(job.spec.source, Source)
    spec, folder, format_ = job.spec.source, destination.parent, format_of(job)
    for part in spec.parts():
        if part.key != "source.average":
            _check_exists(part.path)
    manifest_name = destination.name + MANIFEST_SUFFIX
    manifest = manifest or (
        os.path.isfile(folder / manifest_name) and bool(read_manifest(folder / manifest_name))
    )
    try:
        with temporary_path(folder) as area:
            staged = area / "files"
            staged.mkdir(parents=True)
            # With no project to keep a download in, it goes when the staging area does.
            opened = OpenSource(spec, Path(), Downloads(area), activity)
            opened.check_pin(activity)
            target = Destination(folder / job.file, folder / manifest_name, opened.files, force)
            target.refuse_early(is_file=bool(format_.suffix))

            def progress(stage: str) -> None:
                if stage == "writing" and format_.uses().weights:
                    activity.follow(stage, lambda: opened.bytes_read, materials.selected().nbytes)
                else:
                    activity.set(stage)

            activity.set("reading")
            materials = format_.make_materials(
                Path.cwd(),
                # Only a manifest needs the digests that `loaded` takes.
                open_source=lambda: opened.loaded if manifest else opened.loaded_without_digests,
                open_session=_no_model,
                progress=progress,
                source_file=lambda: opened.main,
            )
            try:
                output = execute(format_, materials, staged)
            except CheckError as error:
                raise CheckError(f"{destination} was not written: {error}") from None
            size = sum((staged / name).stat().st_size for name in files_under(staged))
            if manifest:
                (staged / manifest_name).write_bytes(_manifest(format_, materials, staged, output))
            if not opened.is_unchanged():
                raise WeightsmithError(
                    "the source changed while it was read. Try again once nothing writes there."
                )
            notes = materials.source().notes_for(job) if format_.uses().weights else []
            activity.set("flushing to disk")
            target.publish(staged)
    except OSError as error:
        raise WeightsmithError(f"{destination} was not written: {error.strerror or error}") from None
    warnings = [describe(warning) for warning in warnings_in(output.checks)]
    return Conversion(folder / job.file, size, opened.size, output.details, output.summary, notes, warnings)


def _check_exists(path: str) -> None:
    local = Path(path)
    if not is_url(path) and not local.exists():
        match = nearest(local.name, os.listdir(local.parent)) if local.parent.is_dir() else None
        hint = f" Did you mean '{local.with_name(match)}'?" if match and match != local.name else ""
        raise WeightsmithError(f"{path} does not exist.{hint}")


def _manifest(format_: Format[Any], materials: Materials, staged: Path, output: JobOutput) -> bytes:
    used = materials.selected()
    entry = Entry(
        build={f"library:{name}": library_version(name) for name in format_.libraries()},
        build_found={},
        check={},
        check_found={},
        files=describe_files(staged),
        details=output.details,
        checks=output.checks,
        dropped=output.dropped,
        tensors=weights_digest(used, tensor_digests(used)),
        summary=output.summary,
    )
    return manifest_bytes(format_.job, entry, entry.tensors, materials.root)


def _no_model() -> NoReturn:
    raise WeightsmithError("this format asked for the model without declaring so in `uses`")
