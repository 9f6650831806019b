"""`format: onnx`: what its keys allow, what it depends on, and the way to its steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError, listing, suggestion
from weightsmith.formats.base import Details, Format, Uses
from weightsmith.formats.onnx.options import EXPORT_DEFAULTS, OnnxOptions
from weightsmith.schema.model import data_files

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.formats.onnx.runtime import Runtime
    from weightsmith.models.runner import Runner


class OnnxFormat(Format[OnnxOptions]):
    options_type = OnnxOptions
    suffix = ".onnx"
    is_renamable = True
    viewer = "weightsmith.formats.onnx.viewer:OnnxViewer"

    @property
    def base(self) -> OnnxFormat | None:
        """The ONNX artifact that this one is a variant of."""
        return self.parent if isinstance(self.parent, OnnxFormat) else None

    @property
    def lineage(self) -> list[OnnxOptions]:
        """The options of the export, then of each variant down to this one."""
        return [*(self.base.lineage if self.base else ()), self.options]

    def exported(self, key: str) -> Any:
        """One of the keys that the export settles."""
        value = getattr(self.lineage[0], key)
        return EXPORT_DEFAULTS[key] if value is None else value

    def inherited(self, key: str) -> Any:
        """The key's value in the nearest artifact that sets it."""
        return next((value for options in reversed(self.lineage) if (value := getattr(options, key))), None)

    @property
    def dynamic_dims(self) -> list[str]:
        dynamic = self.exported("dynamic")
        return [dim for dim in self.job.spec.named_dims if dynamic is True or dim in (dynamic or ())]

    @property
    def metadata(self) -> dict[str, str]:
        return dict(sorted({k: v for options in self.lineage for k, v in options.metadata.items()}.items()))

    @cached_property
    def runtime(self) -> Runtime:
        from weightsmith.formats.onnx.runtime import Runtime

        return Runtime(self.job.spec.threads)

    def validate(self) -> None:
        if self.base:
            self._validate_variant(self.base)
        self._validate_precision()
        if self.job.spec.inputs:
            self._validate_names()

    def uses(self) -> Uses:
        if not self.base:
            return Uses(model=True, inputs=True)
        if self.options.quantize != "static":
            return Uses(weights=False)
        data = [*self.options.calibration.values(), *(each.data for each in self.job.spec.inputs.values())]
        # A function that makes samples may live in one of the model's own modules.
        calls_code = any(isinstance(each, dict) and "_target_" in each for each in data)
        return Uses(weights=False, model=calls_code, inputs=True)

    def libraries(self) -> tuple[str, ...]:
        libraries = ["numpy", "onnx", "onnx-ir", "onnxruntime"]
        if not self.base and self.exported("exporter") != "torchscript":
            libraries.append("onnxscript")
        return (*libraries, "onnxslim") if self.options.simplify else tuple(libraries)

    def input_files(self) -> list[str]:
        calibration = [file for data in self.options.calibration.values() for file in data_files(data)]
        return [*self.options.initializers.values(), *calibration]

    def write(self, materials: Materials, path: Path) -> Details:
        from weightsmith.formats.onnx.pipeline import write_onnx

        return write_onnx(self, materials, path)

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.formats.onnx.readback import check_file

        return check_file(self, materials, path, details)

    def can_run(self) -> bool:
        return True

    @contextmanager
    def runner(self, materials: Materials, path: Path, details: Details) -> Iterator[Runner]:
        from weightsmith.formats.onnx.batches import in_batches

        model = materials.model()
        sizes = {
            name: shape[0] for name, _, shape in _input_types(self) if shape and isinstance(shape[0], int)
        }
        try:
            yield in_batches(
                self.runtime.open(path, list(model.reference(model.example()))), model.run, sizes
            )
        finally:
            self.runtime.close()

    def checked_dims(self, details: Details) -> list[str]:
        return self.dynamic_dims

    def extra_draws(self, details: Details) -> int:
        return int(details["extra_draws"])

    def explain_mismatch(self, materials: Materials, path: Path, details: Details, inputs: Any) -> str:
        from weightsmith.formats.checks import tolerance_of
        from weightsmith.formats.onnx.choice import narrow_model_hint
        from weightsmith.formats.onnx.divergence import locate_divergence

        sentences = [narrow_model_hint(materials.model().module)]
        # Quantizing and pruning move every layer, so the first one says nothing.
        if not self.is_lossy():
            sentences.append(locate_divergence(materials.model(), path, inputs, tolerance_of(self) or 0.0))
        if self.inherited("dtype") == "float16":
            sentences.append("keep_dtype keeps a layer in float32.")
        elif not self.is_lossy() and self.exported("exporter") != "auto":
            sentences.append("`exporter: auto` would try the other exporter too.")
        elif details["rejected"] and not self.is_lossy():
            sentences.append(f"It was exported by {details['exporter']}; the other exporter did no better.")
        return " ".join(filter(None, sentences))

    def is_lossy(self) -> bool:
        return self.options.quantize is not None or super().is_lossy()

    def summary(self, details: Details) -> str:
        made = f"{self.options.quantize} int8" if self.options.quantize else details["exporter"]
        return f"opset {details['opset']}, {made}"

    def _validate_variant(self, base: OnnxFormat) -> None:
        name = base.job.name
        self.refuse_keys(("keep", "drop", "prune"), f"'{name}' is an ONNX graph already. Set it there.")
        for key in EXPORT_DEFAULTS:
            if getattr(self.options, key) not in (None, self.exported(key)):
                raise WeightsmithError(
                    f"{key} can't be changed here: it is inherited from '{name}'. "
                    "Set it there, or leave out `from` to export again."
                )
        if _input_types(self) != _input_types(base):
            raise WeightsmithError(
                f"inputs and dims can't change the shapes and dtypes that '{name}' was exported with. "
                "Leave out `from` to export again."
            )
        narrowed = base.inherited("quantize") or base.inherited("dtype") == "float16"
        if narrowed and (self.options.quantize or self.options.dtype):
            raise WeightsmithError(
                f"'{name}' is not in float32 any more, so dtype and quantize can't start from it. "
                "Make this from a float32 export."
            )

    def _validate_precision(self) -> None:
        options = self.options
        if options.dtype == "bfloat16" or any(i.dtype == "bfloat16" for i in self.job.spec.inputs.values()):
            raise WeightsmithError(
                "dtype: onnxruntime can't run bfloat16 on a CPU, so it couldn't be checked. Use float16."
            )
        if options.dtype == "float16" and options.quantize:
            raise WeightsmithError("give dtype: float16 or quantize, not both: quantizing needs float32")
        if options.dtype != "float16":
            self.refuse_keys(("on_overflow",), "it needs `dtype: float16`")
            if not options.quantize:
                self.refuse_keys(("keep_dtype",), "it needs `dtype: float16` or quantize")
        if options.quantize != "static":
            self.refuse_keys(("calibration",), "it needs `quantize: static`")
            return
        inputs = self.job.spec.inputs
        for name in options.calibration:
            if name not in inputs:
                raise WeightsmithError(f"calibration: there is no input '{name}'.{suggestion(name, inputs)}")
        if (
            inputs
            and not options.calibration
            and not any(spec.data or spec.range for spec in inputs.values())
        ):
            raise WeightsmithError(
                "quantize: static measures the activations' ranges, and needs samples for it. "
                f"Add `calibration: {{{next(iter(inputs))}: FILE.npy}}`, or give the inputs data or a range."
            )

    def _validate_names(self) -> None:
        spec, dynamic = self.job.spec, self.options.dynamic
        for dim in dynamic if isinstance(dynamic, tuple) else ():
            if dim not in spec.named_dims:
                raise WeightsmithError(
                    f"dynamic: no input's shape has the name '{dim}'.{suggestion(dim, spec.named_dims)}"
                )
        check_count("input", self.options.input_names, list(spec.inputs))
        if spec.outputs:
            check_count("output", self.options.output_names, list(spec.outputs))
        check_distinct(
            [
                *(self.inherited("input_names") or spec.inputs),
                *(self.inherited("output_names") or spec.outputs),
                *self.options.initializers,
            ]
        )


def check_count(kind: str, given: Sequence[str], own: Sequence[str]) -> None:
    if given and len(given) != len(own):
        raise WeightsmithError(
            f"{kind}_names has {len(given)} ({listing(given)}), and the model {len(own)} ({listing(own)}). "
            f"Name every {kind}, in order."
        )


def check_distinct(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise WeightsmithError(
            f"'{repeated[0]}' is used twice, and an ONNX graph's inputs, outputs and initializers need "
            "names of their own. Set input_names or output_names."
        )


def _input_types(format_: OnnxFormat) -> list[tuple[str, str, list[int | str]]]:
    spec = format_.job.spec
    first = {dim: size[0] if isinstance(size, tuple) else size for dim, size in spec.dims.items()}
    fixed: dict[int | str, int] = {dim: first[dim] for dim in first if dim not in format_.dynamic_dims}
    return [
        (name, each.dtype, [fixed.get(axis, axis) for axis in each.shape])
        for name, each in spec.inputs.items()
    ]
