"""What a tkdnn artifact holds, by its index."""

from pathlib import Path
from typing import Any

import msgspec

from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.tkdnn.index import read_index
from weightsmith.storage.paths import files_under
from weightsmith.text import escape_controls, left_out, table
from weightsmith.units import counted, format_size

_FIRST_LAYERS = 20


def inspect_tkdnn(folder: Path) -> dict[str, Any]:
    index = read_index(folder)
    if missing := sorted(index.files - {*files_under(folder)}):
        raise WeightsmithError(f"{folder} lacks {listing(missing)}. Build or copy it again.")
    return {
        "path": str(folder),
        "size": sum((folder / file).stat().st_size for file in index.files),
        "inputs": msgspec.to_builtins(list(index.inputs)),
        "outputs": msgspec.to_builtins(list(index.outputs)),
        "layers": msgspec.to_builtins(index.layers),
        "dumps": len(index.debug),
    }


def render_tkdnn(report: dict[str, Any], everything: bool) -> str:
    layers = report["layers"]
    shown = layers if everything else layers[:_FIRST_LAYERS]
    ports = [
        (side.removesuffix("s"), port["name"], port["dtype"], str(list(port["shape"])))
        for side in ("inputs", "outputs")
        for port in report[side]
    ]
    rows = [
        (
            layer["file"],
            layer["type"] + " + BatchNorm" * layer["batchnorm"],
            f"{list(layer['input_dims'])} -> {list(layer['output_dims'])}",
        )
        for layer in shown
    ]
    lines = [
        escape_controls(f"{report['path']}: tkdnn, {format_size(report['size'])}"),
        *table(ports),
        "",
        f"{counted(len(layers), 'layer')} with weights, {counted(report['dumps'], 'debug dump')}",
        *table(rows),
        *left_out(len(layers), len(shown)),
    ]
    return "\n".join(lines)
