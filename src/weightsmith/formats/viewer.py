"""What `inspect`, `diff` and releases know of a format's finished files. It needs no recipe or job."""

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
from weightsmith.text import escape_controls, left_out, table
from weightsmith.units import counted, format_size

if TYPE_CHECKING:
    from weightsmith.tensors.weights import Weights

_FIRST_TENSORS = 12


@dataclass(frozen=True)
class Contents:
    # JSON data, shown as one line for each key: inputs, outputs, operators, a version.
    properties: dict[str, Any] = field(default_factory=dict)
    # The tensors, if they can be read without running anything.
    weights: Weights | None = None
    # A digest of all that the file computes besides `weights`. Without one, only the same bytes are equal.
    structure: str | None = None
    # The artifact's other files, such as the weights beside a graph.
    beside: Sequence[Path] = ()


class Viewer:
    """Most formats give `title`, `recognizes` and `contents`. The reports follow from those."""

    # Completes "FILE is ...".
    title: ClassVar[str] = ""

    def recognizes(self, path: Path) -> bool:
        """Whether a file or folder is of this format. Each viewer is asked about each file, so be quick."""
        return False

    def contents(self, path: Path) -> Contents:
        """Read a file that may be a stranger's, so run none of its code."""
        return Contents()

    def steps(self, options: Mapping[str, Any], details: Mapping[str, Any]) -> list[str]:
        """What this format did, in a few words each, for the report and the model card: `static int8`."""
        return []

    def former_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The keys that `reproduce` must add to get the file of a version with other defaults.

        `options` are from that version's manifest, which lists every key that it had.
        """
        return {}

    def rounding(
        self, manifest: Mapping[str, Any], changed: Sequence[str], old: Path, new: Path
    ) -> tuple[str, float] | None:
        """For `reproduce`, if the `changed` files hold values that another CPU rounds differently: what
        those are, and their largest relative L2 distance. `old` and `new` are the recipe's two folders."""
        return None

    def is_derived(self, file: str) -> bool:
        """Whether a file is computed from the artifact's others, and so says less about a difference."""
        return False

    def inspect(self, path: Path, stats: bool) -> dict[str, Any]:
        """JSON data. With `stats`, the tensors' elements are read too."""
        from weightsmith.tensors.statistics import tensor_statistics

        contents = self._read(path)
        return {
            "path": str(path),
            "size": sum(file.stat().st_size for file in _files(path, contents)),
            "properties": contents.properties,
            "tensors": [
                {
                    "name": name,
                    "dtype": tensor.dtype.name,
                    "shape": list(tensor.shape),
                    "bytes": tensor.nbytes,
                }
                | (tensor_statistics(tensor) if stats else {})
                for name, tensor in (contents.weights or {}).items()
            ],
        }

    def render(self, report: dict[str, Any], everything: bool) -> str:
        """What `inspect` gave, for the terminal. Long lists are cut short, unless `everything` is set."""
        from weightsmith.tensors.statistics import tensor_row

        lines = [escape_controls(f"{report['path']}: {self.title}, {format_size(report['size'])}")]
        lines += table([(key, _shown(value, everything)) for key, value in report["properties"].items()])
        if tensors := report["tensors"]:
            most = None if everything else _FIRST_TENSORS
            lines += [
                "",
                f"{counted(len(tensors), 'tensor')}, {format_size(sum(t['bytes'] for t in tensors))}",
            ]
            lines += [
                *table(list(map(tensor_row, tensors[:most])), right={3, 4}),
                *left_out(len(tensors), most),
            ]
        return "\n".join(lines)

    def compares(self, a: Path, b: Path) -> bool:
        return self.recognizes(a) and self.recognizes(b)

    def diff(self, a: Path, b: Path, tolerance: float | None) -> dict[str, Any]:
        """JSON data, whose `equal` is the verdict. `tolerance` is for the tensors' values."""
        from weightsmith.tensors.differences import compare_weights
        from weightsmith.tensors.weights import Weights

        first, second = self._read(a), self._read(b)
        properties = changed_keys(first.properties, second.properties)
        tensors = compare_weights(first.weights or Weights({}), second.weights or Weights({}), tolerance)
        if first.structure is None:
            ours, theirs = _files(a, first), _files(b, second)
            same = len(ours) == len(theirs) and all(
                filecmp.cmp(*pair, shallow=False) for pair in zip(ours, theirs, strict=True)
            )
        else:
            same = first.structure == second.structure
        return {
            "a": str(a),
            "b": str(b),
            "equal": same and tensors["equal"] and not properties,
            "also_differs": None if same else "bytes" if first.structure is None else "graphs",
            "properties": properties,
            "tensors": tensors,
        }

    def render_diff(self, report: dict[str, Any], everything: bool) -> str:
        from weightsmith.tensors.differences_text import comparison_lines

        lines = [f"A: {report['a']}", f"B: {report['b']}"]
        for key, sides in report["properties"].items():
            lines.append(f"  {key}: {' -> '.join(_shown(side, everything) for side in sides)}")
        lines += comparison_lines(report["tensors"], everything)
        lines += [f"  their {report['also_differs']} differ"] if report["also_differs"] else []
        lines.append("Equal." if report["equal"] else "Different.")
        return "\n".join(map(escape_controls, lines))

    def _read(self, path: Path) -> Contents:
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
    folder = names[0].partition("/")[0] + "/" if names else ""
    return folder if {folder + member for member in members} <= set(names) else None


def changed_keys(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Both values of each key that differs."""
    return {key: [a.get(key), b.get(key)] for key in {**a, **b} if a.get(key) != b.get(key)}


def _files(path: Path, contents: Contents) -> list[Path]:
    return [*([path / name for name in files_under(path)] if path.is_dir() else [path]), *contents.beside]


def _shown(value: Any, everything: bool) -> str:
    if isinstance(value, dict):
        value = [f"{key} {_shown(item, everything)}" for key, item in value.items()]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return listing(value, len(value) if everything else 20)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
