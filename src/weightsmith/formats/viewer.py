"""`Viewer`: how `inspect`, `diff` and releases read a format's finished files, without a recipe or a job."""

from __future__ import annotations

import filecmp
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from weightsmith.errors import WeightsmithError, listing
from weightsmith.storage.paths import files_under
from weightsmith.text import counted, escape_controls, format_size, left_out, table

if TYPE_CHECKING:
    from weightsmith.tensors.weights import Weights

# How many tensors, and how many items of a property, are shown without --all.
_MAX_TENSORS = 12
_MAX_ITEMS = 20


@dataclass(frozen=True)
class Contents:
    """What a viewer has read from a file."""

    # JSON data, shown as one line for each key: inputs, outputs, operators, a version.
    properties: dict[str, Any] = field(default_factory=dict)
    # The tensors, if they can be read without running anything.
    weights: Weights | None = None
    # A digest of all that the file computes besides `weights`. Without one, only the same bytes are equal.
    structure: str | None = None
    # The artifact's other files, such as the weights beside a graph.
    beside: Sequence[Path] = ()


class Viewer:
    """Describes and compares the files of one format.

    Most formats give only `title`, `recognizes` and `contents`. The reports follow from those.
    """

    # Completes "FILE is ...".
    title: ClassVar[str] = ""

    def recognizes(self, path: Path) -> bool:
        """Whether a file or folder is of this format. Each viewer is asked about each file, so be quick."""
        return False

    def contents(self, path: Path) -> Contents:
        """Read a file that may be a stranger's, so run none of its code."""
        return Contents()

    def files_beside(self, path: Path) -> Sequence[Path]:
        """The other files that `diff` reads with this one, such as a graph's weights."""
        return self._read(path).beside

    def steps(self, options: Mapping[str, Any], details: Mapping[str, Any]) -> list[str]:
        """What this format did, in a few words each, for the report and the model card: `static int8`."""
        return []

    def rounding(
        self, manifest: Mapping[str, Any], changed: Sequence[str], old: Path, new: Path
    ) -> tuple[str, float] | None:
        """Tell `reproduce` whether another CPU's rounding could explain the `changed` files.

        If so, return what the rounded values are, in words, and their largest relative L2 distance. `old` and
        `new` are the recipe's released and rebuilt folders.
        """
        return None

    def is_derived(self, file: str) -> bool:
        """Whether a file is computed from the artifact's others, and so says less about a difference."""
        return False

    def inspect(self, path: Path, stats: bool) -> dict[str, Any]:
        """Describe a file as JSON data. With `stats`, the tensors' elements are read too."""
        from weightsmith.tensors.statistics import tensor_statistics

        contents = self._read(path)
        tensors = []
        for name, tensor in (contents.weights or {}).items():
            row = {
                "name": name,
                "dtype": tensor.dtype.name,
                "shape": list(tensor.shape),
                "bytes": tensor.nbytes,
            }
            if stats:
                row |= tensor_statistics(tensor)
            tensors.append(row)
        return {
            "path": str(path),
            "size": sum(file.stat().st_size for file in _files(path, contents)),
            "properties": contents.properties,
            "tensors": tensors,
        }

    def render(self, report: dict[str, Any], everything: bool) -> str:
        """What `inspect` gave, for the terminal. Long lists are cut short, unless `everything` is set."""
        from weightsmith.tensors.statistics import tensor_row

        lines = [escape_controls(f"{report['path']}: {self.title}, {format_size(report['size'])}")]
        properties = report["properties"]
        lines += table([(key, _format_property(value, everything)) for key, value in properties.items()])
        if tensors := report["tensors"]:
            limit = None if everything else _MAX_TENSORS
            size = sum(tensor["bytes"] for tensor in tensors)
            lines += ["", f"{counted(len(tensors), 'tensor')}, {format_size(size)}"]
            lines += table([tensor_row(tensor) for tensor in tensors[:limit]], right={3, 4})
            lines += left_out(len(tensors), limit)
        return "\n".join(lines)

    def compares(self, a: Path, b: Path) -> bool:
        """Whether this viewer's `diff` takes these two files."""
        return self.recognizes(a) and self.recognizes(b)

    def diff(self, a: Path, b: Path, tolerance: float | None) -> dict[str, Any]:
        """Compare two files, as JSON data whose `equal` is the verdict. `tolerance` is for the tensors."""
        from weightsmith.tensors.differences import compare_weights
        from weightsmith.tensors.weights import Weights

        first = self._read(a)
        second = self._read(b)
        properties = changed_keys(first.properties, second.properties)
        tensors = compare_weights(first.weights or Weights({}), second.weights or Weights({}), tolerance)
        also_differs = None
        if first.structure is None:
            if not _have_same_bytes(_files(a, first), _files(b, second)):
                also_differs = "bytes"
        elif first.structure != second.structure:
            also_differs = "graphs"
        return {
            "a": str(a),
            "b": str(b),
            "equal": not also_differs and tensors["equal"] and not properties,
            "also_differs": also_differs,
            "properties": properties,
            "tensors": tensors,
        }

    def render_diff(self, report: dict[str, Any], everything: bool) -> str:
        """What `diff` gave, for the terminal. Long lists are cut short, unless `everything` is set."""
        from weightsmith.tensors.differences import comparison_lines

        lines = [f"A: {report['a']}", f"B: {report['b']}"]
        for key, sides in report["properties"].items():
            lines.append(f"  {key}: {' -> '.join(_format_property(side, everything) for side in sides)}")
        lines += comparison_lines(report["tensors"], everything)
        if report["also_differs"]:
            lines.append(f"  their {report['also_differs']} differ")
        if report["equal"]:
            lines.append("Equal.")
        else:
            lines.append("Different.")
        return "\n".join(map(escape_controls, lines))

    def _read(self, path: Path) -> Contents:
        """`contents`, with any failure of the format's library turned into a message."""
        try:
            contents = self.contents(path)
        except WeightsmithError:
            raise
        except Exception as error:
            raise WeightsmithError(f"{path} looks like {self.title}, but can't be read: {error}") from error
        if missing := [file.name for file in contents.beside if not file.is_file()]:
            raise WeightsmithError(f"{path} needs {listing(missing)} beside it. Build or copy it again.")
        return contents


def zip_folder(path: Path, *members: str) -> str | None:
    """For `recognizes`: the top folder of a zip archive, with its slash, if it holds these members."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OSError):
        return None
    folder = ""
    if names:
        folder = names[0].partition("/")[0] + "/"
    if not {folder + member for member in members} <= set(names):
        return None
    return folder


def changed_keys(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Both values of each key that differs."""
    return {key: [a.get(key), b.get(key)] for key in {**a, **b} if a.get(key) != b.get(key)}


def _files(path: Path, contents: Contents) -> list[Path]:
    """All the files of the artifact at `path`."""
    if path.is_dir():
        return [*(path / name for name in files_under(path)), *contents.beside]
    return [path, *contents.beside]


def _have_same_bytes(first: Sequence[Path], second: Sequence[Path]) -> bool:
    if len(first) != len(second):
        return False
    return all(filecmp.cmp(a, b, shallow=False) for a, b in zip(first, second, strict=True))


def _format_property(value: Any, everything: bool) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        value = [f"{key} {_format_property(item, everything)}" for key, item in value.items()]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        limit = len(value) if everything else _MAX_ITEMS
        return listing(value, limit)
    return json.dumps(value, ensure_ascii=False)
