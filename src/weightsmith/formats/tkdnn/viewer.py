"""tkdnn artifacts in `inspect`, `diff` and releases."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.tkdnn.dumps import diff_dumps, dump_error, is_dump_pair, render_dump_diff
from weightsmith.formats.tkdnn.index import is_tkdnn_folder, read_index
from weightsmith.formats.viewer import Viewer
from weightsmith.storage.paths import files_under
from weightsmith.text import counted, escape_controls, format_size, left_out, table

_FIRST_LAYERS = 20


class TkdnnViewer(Viewer):
    """Lists an artifact's layers, and compares two folders of activation dumps."""

    title = "a tkdnn artifact"

    def recognizes(self, path: Path) -> bool:
        return is_tkdnn_folder(path)

    def rounding(
        self, manifest: Mapping[str, Any], changed: Sequence[str], old: Path, new: Path
    ) -> tuple[str, float] | None:
        folder = f"{manifest['options']['file']}/{manifest['details'].get('activations')}/"
        if not all(name.startswith(folder) for name in changed):
            return None
        return "activations", max(dump_error(old / name, new / name) for name in changed)

    def is_derived(self, file: str) -> bool:
        return "/debug/" in file

    def inspect(self, path: Path, stats: bool) -> dict[str, Any]:
        if stats:
            raise WeightsmithError(f"{path} is a tkdnn artifact: --stats and --weights are for checkpoints")
        index = read_index(path)
        missing = sorted(index.files - set(files_under(path)))
        if missing:
            raise WeightsmithError(f"{path} lacks {listing(missing)}. Build or copy it again.")
        return {
            "path": str(path),
            "size": sum((path / file).stat().st_size for file in index.files),
            "inputs": msgspec.to_builtins(list(index.inputs)),
            "outputs": msgspec.to_builtins(list(index.outputs)),
            "layers": msgspec.to_builtins(index.layers),
            "dumps": len(index.debug),
        }

    def render(self, report: dict[str, Any], everything: bool) -> str:
        layers = report["layers"]
        shown = layers if everything else layers[:_FIRST_LAYERS]
        ports = [_port_row("input", port) for port in report["inputs"]]
        ports += [_port_row("output", port) for port in report["outputs"]]
        lines = [
            escape_controls(f"{report['path']}: tkdnn, {format_size(report['size'])}"),
            *table(ports),
            "",
            f"{counted(len(layers), 'layer')} with weights, {counted(report['dumps'], 'debug dump')}",
            *table([_layer_row(layer) for layer in shown]),
            *left_out(len(layers), len(shown)),
        ]
        return "\n".join(lines)

    def compares(self, a: Path, b: Path) -> bool:
        return is_dump_pair(a, b)

    def diff(self, a: Path, b: Path, tolerance: float | None) -> dict[str, Any]:
        return diff_dumps(a, b, tolerance)

    def render_diff(self, report: dict[str, Any], everything: bool) -> str:
        return render_dump_diff(report)


def _port_row(side: str, port: Mapping[str, Any]) -> tuple[str, ...]:
    return side, port["name"], port["dtype"], str(list(port["shape"]))


def _layer_row(layer: Mapping[str, Any]) -> tuple[str, ...]:
    layer_type = layer["type"]
    if layer["batchnorm"]:
        layer_type += " + BatchNorm"
    return layer["file"], layer_type, f"{list(layer['input_dims'])} -> {list(layer['output_dims'])}"
