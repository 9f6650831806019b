"""ncnn models in `inspect` and `diff`. The .bin has no index, so its tensors aren't listed."""

from collections import Counter
from pathlib import Path
from typing import Any

from weightsmith.formats.runtime.pairs import graph_files, label
from weightsmith.formats.viewer import Contents, Viewer


class NcnnViewer(Viewer):
    title = "an ncnn model"

    def recognizes(self, path: Path) -> bool:
        return bool(_graphs(path))

    def contents(self, path: Path) -> Contents:
        files, properties = _graphs(path), dict[str, Any]()
        for file in files:
            _, counts, *lines = file.read_text(encoding="utf-8").splitlines()
            layers = [line.split() for line in lines if line.strip()]
            if len(layers) != int(counts.split()[0]):
                raise ValueError(f"{file.name} has {len(layers)} of its {counts.split()[0]} layers")
            taken = {blob for layer in layers for blob in layer[4:][: int(layer[2])]}
            made = [
                (layer[0], blob) for layer in layers for blob in layer[4 + int(layer[2]) :][: int(layer[3])]
            ]
            prefix = label(file, files)
            properties |= {
                f"{prefix}inputs": [blob for kind, blob in made if kind == "Input"],
                f"{prefix}outputs": [blob for kind, blob in made if kind != "Input" and blob not in taken],
                f"{prefix}layers": dict(
                    Counter(layer[0] for layer in layers if layer[0] != "Input").most_common()
                ),
            }
        beside = [file.with_suffix(".bin") for file in files]
        return Contents(properties, beside=[file for file in beside if path.is_file() or not file.is_file()])


def _graphs(path: Path) -> list[Path]:
    return graph_files(path, ".param", b"7767517") if path.is_dir() or path.suffix == ".param" else []
