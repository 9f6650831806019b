"""Giving a runtime's artifact the name and the metadata by which the recipe's kind opens it."""

from __future__ import annotations

import dataclasses
import zipfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from weightsmith.errors import CheckError
from weightsmith.formats.base import Format, Layout
from weightsmith.models.kinds.exports import OpensExports
from weightsmith.models.kinds.registry import kind_class
from weightsmith.schema.job import Job
from weightsmith.schema.model import ModelSpec

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials


def folder_ending(job: Job) -> str:
    """The ending of a folder's name by which the kind's library knows the job's format, if any."""
    return _opening_class(job).export_ending(job.format)


def is_cast_on_loading(job: Job) -> bool:
    """Whether the kind's library casts a TorchScript module's weights."""
    return _opening_class(job).casts_modules


def with_folder_ending(layout: Layout, job: Job) -> Layout:
    """The layout, with that ending on its default name."""
    ending = folder_ending(job)
    if not ending:
        return layout
    return dataclasses.replace(layout, default_file=job.name.removesuffix(ending) + ending)


def exported_spec(format_: Format[Any], materials: Materials) -> ModelSpec:
    """The job's spec, in which the inputs' axes that the file fixes have their sizes in place of names."""
    spec = format_.job.spec
    dynamic = format_.dynamic_dims() or []
    if set(spec.named_dims) <= set(dynamic):
        return spec
    sizes = {dim: size for dim, size in materials.model().example().dims.items() if dim not in dynamic}
    inputs = dict(spec.inputs)
    for name, each in spec.inputs.items():
        if each.shape:
            shape = tuple(sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in each.shape)
            inputs[name] = replace(each, shape=shape)
    return replace(spec, inputs=inputs)


def as_the_kind_exports(
    format_: Format[Any], materials: Materials, module: Any
) -> AbstractContextManager[None]:
    """Around an export of the module: the changes that its kind makes for this format."""
    kind = _opening_kind(format_, materials)
    if kind is None:
        return nullcontext()
    return kind.exporting(format_.job.format, module, exported_spec(format_, materials))


def kind_files(format_: Format[Any], materials: Materials) -> dict[str, str]:
    """The texts that the kind's library reads in this artifact, by their names."""
    kind = _opening_kind(format_, materials)
    if kind is None:
        return {}
    return kind.export_files(format_.job.format, _reference(materials), exported_spec(format_, materials))


def output_units(format_: Format[Any], materials: Materials) -> dict[str, list[float]]:
    """The factors by which the kind's library multiplies the channels of this artifact's outputs."""
    kind = _opening_kind(format_, materials)
    if kind is None:
        return {}
    return kind.output_units(format_.job.format, _reference(materials), exported_spec(format_, materials))


def write_in_folder(files: Mapping[str, str], folder: Path) -> None:
    """Write the texts as files."""
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())


def append_as_archive(files: Mapping[str, str], path: Path) -> None:
    """Put a zip archive of the texts after a file's own bytes, as LiteRT's associated files are stored."""
    if not files:
        return
    with zipfile.ZipFile(path, "a") as archive:
        for name, text in files.items():
            # Its date is fixed by default, and its system would be the one that builds.
            member = zipfile.ZipInfo(name)
            member.create_system = 0
            archive.writestr(member, text)


def require_texts(files: Mapping[str, str], path: Path, prefix: str = "") -> None:
    """Raise CheckError unless a folder or a zip archive has these texts, with `prefix` before their names."""
    for name, text in files.items():
        if _read(path, prefix + name) != text.encode():
            raise CheckError(f"it lacks the model's metadata in {name}, or has other metadata there")


def _opening_class(job: Job) -> type[OpensExports]:
    """The job's kind if it opens exports, and otherwise the class that has the defaults."""
    # A folder of the recipe's own `graphs` is nothing that a library would know.
    if job.spec.kind_name and not job.spec.graphs:
        kind = kind_class(job.spec.kind_name)
        if issubclass(kind, OpensExports):
            return kind
    return OpensExports


def _opening_kind(format_: Format[Any], materials: Materials) -> OpensExports | None:
    if materials.graph or _opening_class(format_.job) is OpensExports:
        return None
    kind = materials.kind()
    assert isinstance(kind, OpensExports)
    return kind


def _reference(materials: Materials) -> Callable[[], Any]:
    return lambda: materials.session().reference().module


def _read(path: Path, name: str) -> bytes | None:
    try:
        if path.is_dir():
            return (path / name).read_bytes()
        with zipfile.ZipFile(path) as archive:
            return archive.read(name)
    except (FileNotFoundError, KeyError, zipfile.BadZipFile):
        return None
