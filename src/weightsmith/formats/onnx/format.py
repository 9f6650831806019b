"""`format: onnx`: what its keys allow, what it depends on, and the way to its steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError, listing, suggestion
from weightsmith.formats.base import Details, Uses
from weightsmith.formats.onnx.options import (
    EXPORT_DEFAULTS,
    INT4_OPSET,
    QUANTIZE_KEYS,
    OnnxOptions,
    quantization_name,
)
from weightsmith.formats.onnx.search import OnnxSpace
from weightsmith.formats.onnx.settings import Settings, check_count, check_distinct
from weightsmith.formats.runtime.format import Loaded, RuntimeFormat
from weightsmith.schema.artifact import CAST_KEYS
from weightsmith.schema.dims import example_sizes
from weightsmith.schema.model import data_files
from weightsmith.toolchains.toolchain import Toolchain

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.formats.onnx.runtime import Runtime
    from weightsmith.models.graph import Graph


class OnnxFormat(RuntimeFormat[OnnxOptions]):
    options_type = OnnxOptions
    suffix = ".onnx"
    is_renamable = True
    viewer = "weightsmith.formats.onnx.viewer:OnnxViewer"
    honours = frozenset({"dynamic", *CAST_KEYS})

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

    def dynamic_key(self) -> bool | tuple[str, ...]:
        dynamic: bool | tuple[str, ...] = self.exported("dynamic")
        return dynamic

    @cached_property
    def settings(self) -> Settings:
        return Settings(
            options=self.options,
            is_variant=self.base is not None,
            is_lossy=self.is_lossy(),
            opset=self.exported("opset"),
            exporter=self.exported("exporter"),
            fold_constants=self.exported("fold_constants"),
            dynamic=self.dynamic_dims(),
            metadata=dict(sorted({k: v for each in self.lineage for k, v in each.metadata.items()}.items())),
            input_names=self.inherited("input_names") or (),
            output_names=self.inherited("output_names") or (),
            dtype=self.inherited("dtype"),
            quantize=self.inherited("quantize"),
            simplify=bool(self.inherited("simplify")),
        )

    def settings_for(self, materials: Materials) -> Settings:
        """With the metadata that the recipe's kind gives, which planning can't know."""
        if self.job.spec.kind is None:
            return self.settings
        given = materials.kind().metadata(lambda: materials.open_session().module, self.job.spec)
        return replace(self.settings, metadata=dict(sorted((given | self.settings.metadata).items())))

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
        if self.options.dtype == "float16":
            # The activations' ranges, and the model's own casts, decide which nodes stay in float32.
            return Uses(weights=False, model=True, inputs=True)
        if self.options.quantize != "static":
            return Uses(weights=False)
        inputs = (each for graph in self.job.spec.by_graph().values() for each in graph.tensors.values())
        data = [*self.options.calibration.values(), *(each.data for each in inputs)]
        # A function that makes samples may live in one of the model's own modules.
        calls_code = any(isinstance(each, dict) and "_target_" in each for each in data)
        return Uses(weights=False, model=calls_code, inputs=True)

    def libraries(self) -> tuple[str, ...]:
        libraries = ["numpy", "onnx", "onnx-ir", "onnxruntime"]
        if self.options.quantize == "int4" or (not self.base and self.exported("exporter") != "torchscript"):
            libraries.append("onnxscript")
        return (*libraries, "onnxslim") if self.options.simplify else tuple(libraries)

    def input_files(self) -> list[str]:
        calibration = [file for data in self.options.calibration.values() for file in data_files(data)]
        return [*self.options.initializers.values(), *calibration]

    def write(self, materials: Materials, path: Path) -> Details:
        from weightsmith.formats.onnx.write import write_onnx

        if self.base:
            export = self.base
            while export.base:
                export = export.base
            # A pruned export computes other values than the source model.
            exported = export.make_materials(
                materials.root, open_source=materials.open_source, open_session=materials.open_session
            )
            return write_onnx(
                None, self.settings_for(materials), materials, self.runtime, path, exported.module
            )
        return super().write(materials, path)

    def export(self, graph: Graph, path: Path, tools: Toolchain) -> Details:
        return self._write_graph(lambda: graph, path)

    def _write_graph(self, make_graph: Callable[[], Graph], path: Path) -> Details:
        """Each exporter gets a graph of its own, so that the model can be freed while its file is judged."""
        from weightsmith.formats.onnx.write import write_onnx
        from weightsmith.formats.runtime.export import failing_briefly

        materials = self.materials
        with failing_briefly():
            return write_onnx(make_graph, self.settings_for(materials), materials, self.runtime, path)

    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return self.runtime.open(path, self.materials.model())

    @contextmanager
    def timed(self, materials: Materials, path: Path, details: Details) -> Iterator[Loaded]:
        from weightsmith.formats.onnx.runtime import open_session

        session = open_session(path, self.job.spec.threads)
        names = [port.name for port in session.get_inputs()]
        yield lambda inputs: session.run(
            None, {n: x.numpy() for n, x in zip(names, inputs.values(), strict=True)}
        )

    def search_space(self) -> OnnxSpace:
        return OnnxSpace(self.options, self.allows_int4())

    def keeps_noise(self, operator: str) -> bool:
        from weightsmith.formats.onnx.random_ops import REPLAYED

        return operator.removesuffix("_like") in REPLAYED

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.formats.onnx.read_back import check_file

        # A lossy artifact's export was held to the model with the same weights when it was chosen.
        self.runtime.check_validity(path)
        return check_file(self.settings_for(materials), materials, path, details)

    def may_freeze(self, details: Details) -> bool:
        return bool(details.get("may_freeze", True))

    def explain_mismatch(self, materials: Materials, path: Path, details: Details, inputs: Any) -> str:
        from weightsmith.checks.verdicts import Standard
        from weightsmith.formats.onnx.divergence import locate_divergence
        from weightsmith.formats.onnx.export import narrow_model_hint

        sentences = [narrow_model_hint(materials.model())]
        # Quantizing and pruning change every layer's output, so finding the first that differs wouldn't help.
        if not self.is_lossy():
            tolerance = Standard(self.options.check, precisions=frozenset(self.precisions())).tolerance
            sentences.append(locate_divergence(materials.model(), path, inputs, tolerance or 0.0))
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
        made = quantization_name(self.options.quantize) if self.options.quantize else details["exporter"]
        if (share := details.get("quantization", {}).get("share")) is not None:
            # Rounded down, so that 100% means all.
            made += f", {int(share * 100 + 1e-6)}% of weights quantized"
        return ", ".join([f"opset {details['opset']}", made, *_kept_in_float32(details)])

    def allows_int4(self) -> bool:
        """Whether the recipe has not asked for an opset that lacks 4-bit types."""
        return bool(
            self.exported("opset") == EXPORT_DEFAULTS["opset"] or self.exported("opset") >= INT4_OPSET
        )

    def _validate_variant(self, base: OnnxFormat) -> None:
        name = base.job.name
        self.refuse_keys(("keep", "drop", "prune"), f"'{name}' is an ONNX graph already. Set it there.")
        for key in EXPORT_DEFAULTS:
            if getattr(self.options, key) not in (None, self.exported(key)):
                raise WeightsmithError(
                    f"{key} can't be changed here: it is inherited from '{name}'. "
                    "Set it there, or leave out `from` to export again."
                )
        if _signature(self) != _signature(base):
            raise WeightsmithError(
                f"call, inputs, dims and outputs can't change the shapes and dtypes that '{name}' "
                "was exported with. Leave out `from` to export again."
            )
        narrowed = base.inherited("quantize") or base.inherited("dtype") == "float16"
        if narrowed and (self.options.quantize or self.options.dtype):
            raise WeightsmithError(
                f"'{name}' is not in float32 any more, so dtype and quantize can't start from it. "
                "Make this from a float32 export."
            )

    def _validate_precision(self) -> None:
        options = self.options
        if options.dtype == "bfloat16" or any(i.dtype == "bfloat16" for i in self.job.spec.tensors.values()):
            raise WeightsmithError(
                "dtype: onnxruntime can't run bfloat16 on a CPU, so it couldn't be checked. Use float16."
            )
        if options.dtype == "float16" and options.quantize:
            raise WeightsmithError("give dtype: float16 or quantize, not both: quantizing needs float32")
        if options.dtype != "float16":
            self.refuse_keys(("on_overflow",), "it needs `dtype: float16`")
            if not options.quantize:
                self.refuse_keys(("keep_dtype",), "it needs `dtype: float16` or quantize")
        for mode, keys in QUANTIZE_KEYS.items():
            if options.quantize != mode:
                self.refuse_keys(keys, f"it needs `quantize: {mode}`")
        if options.quantize == "int4" and not self.base and not self.allows_int4():
            raise WeightsmithError(
                f"quantize: int4 makes a file of opset {INT4_OPSET} or more. Leave out opset."
            )
        if options.quantize != "static":
            return
        inputs = self.job.spec.tensors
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
        spec = self.job.spec
        check_count("input", self.options.input_names, list(spec.tensors))
        if spec.outputs:
            check_count("output", self.options.output_names, list(spec.outputs))
        check_distinct(
            [
                *(self.inherited("input_names") or spec.tensors),
                *(self.inherited("output_names") or spec.outputs),
                *self.options.initializers,
            ]
        )


def _kept_in_float32(details: Details) -> list[str]:
    reasons = {"overflow": "would overflow", "cast_up": "the model casts up"}
    return [
        f"float32 for what {reasons[reason]} ({listing(names, 2)})"
        for reason, names in details.get("float32_nodes", {}).items()
    ]


def _signature(format_: OnnxFormat) -> object:
    """What an export fixes: the call, the inputs' types and constants, and where the outputs come from."""
    spec, dynamic = format_.job.spec, format_.dynamic_dims()
    fixed: dict[int | str, int] = {
        dim: n for dim, n in example_sizes(spec.dims).items() if dim not in dynamic
    }
    tensors = [
        (name, s.dtype, [fixed.get(axis, axis) for axis in s.axes]) for name, s in spec.tensors.items()
    ]
    constants = {name: each.value for name, each in spec.inputs.items()}
    return spec.call, tensors, constants, [(name, spec.output(name).at) for name in spec.outputs]
