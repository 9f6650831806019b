"""ONNX files in `inspect`, `diff` and releases. onnx itself is imported only for a file that is one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.sniff import is_onnx
from weightsmith.formats.onnx.options import quantization_name
from weightsmith.formats.viewer import Viewer


class OnnxViewer(Viewer):
    title = "an ONNX model"

    def recognizes(self, path: Path) -> bool:
        return is_onnx(path)

    def steps(self, options: Mapping[str, Any], details: Mapping[str, Any]) -> list[str]:
        if options.get("quantize"):
            return [quantization_name(options["quantize"])]
        return [f"opset {details['opset']}"] if details.get("opset") and not options.get("from") else []

    def former_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        # Version 0.1 had neither key.
        former = {"static": {"activations": "int8"}, "dynamic": {"quantizer": "onnxruntime"}}
        keys = former.get(options.get("quantize") or "", {})
        return {key: value for key, value in keys.items() if key not in options}

    def rounding(
        self, manifest: Mapping[str, Any], changed: Sequence[str], old: Path, new: Path
    ) -> tuple[str, float] | None:
        main, is_calibrated = manifest["options"]["file"], manifest["options"].get("quantize") == "static"
        if not all((folder / main).is_file() for folder in (old, new)):
            return None
        from weightsmith.formats.onnx.rounding import rounding_error

        what = "scales calibrated on activations" if is_calibrated else "weights with BatchNorm folded in"
        return what, rounding_error(old / main, new / main, is_calibrated)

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
