"""ONNX files in `inspect`, `diff` and releases. The onnx package is imported only to read one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.sniff import is_onnx
from weightsmith.formats.onnx.options import quantization_name
from weightsmith.formats.viewer import Viewer


class OnnxViewer(Viewer):
    """Its reports are its own, since they list and compare a graph's nodes as well as its tensors."""

    title = "an ONNX model"

    def recognizes(self, path: Path) -> bool:
        return is_onnx(path)

    def files_beside(self, path: Path) -> Sequence[Path]:
        from weightsmith.formats.onnx.inspection import OnnxFile

        return [path.parent / name for name in OnnxFile(path).data_files()]

    def steps(self, options: Mapping[str, Any], details: Mapping[str, Any]) -> list[str]:
        if options.get("quantize"):
            return [quantization_name(options["quantize"])]
        if details.get("opset") and not options.get("from"):
            return [f"opset {details['opset']}"]
        return []

    def rounding(
        self, manifest: Mapping[str, Any], changed: Sequence[str], old: Path, new: Path
    ) -> tuple[str, float] | None:
        old_file = old / manifest["options"]["file"]
        new_file = new / manifest["options"]["file"]
        if not (old_file.is_file() and new_file.is_file()):
            return None
        from weightsmith.formats.onnx.inspection import rounding_error

        is_calibrated = manifest["options"].get("quantize") == "static"
        values = "scales calibrated on activations" if is_calibrated else "weights with BatchNorm folded in"
        return values, rounding_error(old_file, new_file, is_calibrated)

    def inspect(self, path: Path, stats: bool) -> dict[str, Any]:
        from weightsmith.formats.onnx.inspection import inspect_onnx

        return inspect_onnx(path, stats)

    def render(self, report: dict[str, Any], everything: bool) -> str:
        from weightsmith.formats.onnx.inspection import render_onnx

        return render_onnx(report, everything)

    def diff(self, a: Path, b: Path, tolerance: float | None) -> dict[str, Any]:
        from weightsmith.formats.onnx.inspection import diff_onnx

        return diff_onnx(a, b, tolerance)

    def render_diff(self, report: dict[str, Any], everything: bool) -> str:
        from weightsmith.formats.onnx.inspection import render_onnx_diff

        return render_onnx_diff(report, everything)
