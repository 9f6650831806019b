"""`format: onnx`: what an artifact inherits and depends on, and the way to its writing and its checks."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.checks.plan import CheckPlan
from weightsmith.errors import CheckError, listing
from weightsmith.formats.base import Details, Uses
from weightsmith.formats.onnx.options import OnnxOptions, OnnxSettings, OptionChain, quantization_name
from weightsmith.formats.onnx.search import OnnxSpace
from weightsmith.formats.onnx.validation import validate_options
from weightsmith.formats.runtime.format import GraphFormat, Loaded
from weightsmith.formats.runtime.kind_files import exported_spec
from weightsmith.models.kinds.registry import kind_class
from weightsmith.schema.artifact import CAST_KEYS
from weightsmith.schema.dims import limits_by_dim
from weightsmith.schema.model import data_files
from weightsmith.toolchains.toolchain import Toolchain

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials
    from weightsmith.formats.onnx.runtime import Runtime
    from weightsmith.models.inputs import Tensors

# The key in a file's metadata_props for the ranges of sizes that the recipe declares.
_RANGES_KEY = "weightsmith.size_ranges"
# The words in the build's line for each key of the detail `float32_nodes`.
_FLOAT32_REASONS = {
    "overflow": "would overflow",
    "underflow": "would underflow",
    "cast_up": "the model casts up",
}


class OnnxFormat(GraphFormat[OnnxOptions]):
    """An ONNX file. It is an export of the model, or a variant that is made `from` another ONNX artifact."""

    options_type = OnnxOptions
    suffix = ".onnx"
    is_renamable = True
    viewer = "weightsmith.formats.onnx.viewer:OnnxViewer"
    honours = frozenset({"dynamic", *CAST_KEYS})

    # What a variant inherits.

    @property
    def base(self) -> OnnxFormat | None:
        """The ONNX artifact that this one is a variant of. None for an export."""
        return self.parent if isinstance(self.parent, OnnxFormat) else None

    @property
    def lineage(self) -> list[OnnxFormat]:
        """The export, and then each variant down to this artifact."""
        if self.base is None:
            return [self]
        return [*self.base.lineage, self]

    @cached_property
    def _chain(self) -> OptionChain:
        return OptionChain(tuple(artifact.options for artifact in self.lineage))

    def _settings(self, materials: Materials) -> OnnxSettings:
        metadata: dict[str, str] = {}
        if self.job.spec.kind is not None:
            metadata |= materials.kind().metadata(
                lambda: materials.session().reference().module, exported_spec(self, materials)
            )
        for artifact in self.lineage:
            metadata |= artifact.options.metadata
        if ranges := self.size_ranges():
            metadata[_RANGES_KEY] = json.dumps(limits_by_dim(ranges))
        return OnnxSettings(
            options=self.options,
            is_lossy=self.is_lossy(),
            opset=self._chain.exported("opset"),
            exporter=self._chain.exported("exporter"),
            fold_constants=self._chain.exported("fold_constants"),
            dynamic=self.dynamic_dims(),
            metadata=dict(sorted(metadata.items())),
            input_names=self._chain.inherited("input_names") or (),
            output_names=self._chain.inherited("output_names") or (),
            dtype=self._chain.inherited("dtype"),
            quantize=self._chain.inherited("quantize"),
            simplify=bool(self._chain.inherited("simplify")),
        )

    # Planning and staleness.

    def validate(self) -> None:
        validate_options(self, self.base, self._chain)

    def dynamic_key(self) -> bool | tuple[str, ...]:
        dynamic: bool | tuple[str, ...] = self._chain.exported("dynamic")
        return dynamic

    def advice(self) -> str:
        ways = [f"without `{key}`" for key in ("dtype", "quantize", "simplify") if getattr(self.options, key)]
        export = self.lineage[0]
        others = [name for name in ("torchscript", "dynamo") if name != export.options.exporter]
        keys = [f"`exporter: {name}`" for name in others]
        if self.dynamic_dims():
            keys.append("`dynamic: false`")
        where = f" in '{export.job.name}'" if self.base else ""
        ways.append(f"with {' or '.join(keys)}{where}")
        return f"Try the artifact {', or '.join(ways)}."

    def is_lossy(self) -> bool:
        return self.options.quantize is not None or super().is_lossy()

    def uses(self) -> Uses:
        if self.base is None:
            return Uses(model=True, inputs=True)
        if self.options.dtype == "float16":
            # The activations' ranges, and the model's own casts, decide which nodes stay in float32.
            return Uses(weights=False, model=True, inputs=True)
        if self.options.quantize == "static":
            return Uses(weights=False, model=self._samples_need_the_model(), inputs=True)
        return Uses(weights=False)

    def _samples_need_the_model(self) -> bool:
        """Its outputs may become inputs, and a function that makes samples may live in one of its modules."""
        spec = self.job.spec
        if spec.kind or spec.links or any(graph.feeds for graph in spec.by_graph().values()):
            return True
        sources: list[Any] = list(self.options.calibration.values())
        for graph in self.job.spec.by_graph().values():
            sources += [tensor.data for tensor in graph.tensors.values()]
        return any(isinstance(source, dict) and "_target_" in source for source in sources)

    def libraries(self) -> tuple[str, ...]:
        libraries = ["numpy", "onnx", "onnx-ir", "onnxruntime"]
        may_use_dynamo = self.base is None and self._chain.exported("exporter") != "torchscript"
        if may_use_dynamo or self.options.quantize == "int4":
            libraries.append("onnxscript")
        if self.options.simplify:
            libraries.append("onnxslim")
        return tuple(libraries)

    def input_files(self) -> list[str]:
        calibration = [file for data in self.options.calibration.values() for file in data_files(data)]
        return [*self.options.initializers.values(), *calibration]

    # Writing.

    def keeps_noise(self, operator: str) -> bool:
        from weightsmith.formats.onnx.random_ops import REPLAYABLE_OPERATORS

        return operator.removesuffix("_like") in REPLAYABLE_OPERATORS

    def write(self, materials: Materials, path: Path) -> Details:
        from weightsmith.formats.onnx.write import publish_data_file, write_export, write_variant
        from weightsmith.formats.runtime.export import failing_briefly

        if self.base is None:
            with self.exporting(materials) as source, failing_briefly():
                details = write_export(source, self._settings(materials), materials, self._runtime, path)
        else:
            export = self.lineage[0]
            export_materials = materials.for_ancestor(export.job, export.options)
            details = write_variant(self._settings(materials), materials, export_materials, path)
        if self._is_in_library_folder():
            publish_data_file(path)
        return details | self.range_details()

    def _is_in_library_folder(self) -> bool:
        kind = self.job.spec.kind_name
        return bool(kind) and kind_class(kind).has_side_files

    def summary(self, details: Details) -> str:
        phrases = [f"opset {details['opset']}"]
        if self.options.quantize:
            phrases.append(quantization_name(self.options.quantize))
        else:
            phrases.append(details["exporter"])
        share = details.get("quantization", {}).get("share")
        if share is not None:
            # Rounded down, so that 100% means all.
            phrases.append(f"{int(share * 100 + 1e-6)}% of weights quantized")
        for reason, nodes in details.get("float32_nodes", {}).items():
            phrases.append(f"float32 for what {_FLOAT32_REASONS[reason]} ({listing(nodes, 2)})")
        return ", ".join(phrases)

    # Checking.

    @cached_property
    def _runtime(self) -> Runtime:
        from weightsmith.formats.onnx.runtime import Runtime

        return Runtime(is_converted=self.may_run_in_float16() or bool(self._chain.inherited("quantize")))

    def load(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return self._runtime.open(path, self.materials.model())

    def may_run_in_float16(self) -> bool:
        return bool(self._chain.inherited("dtype") == "float16")

    def load_rounded(self, path: Path, tools: Toolchain) -> AbstractContextManager[Loaded]:
        return self._runtime.open_rounded(path, self.materials.model())

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.formats.onnx.read_back import check_data_file, check_file

        # A pruned export needs no comparison with the pruned model here: choosing the exporter has made it.
        self._runtime.check_validity(path)
        if details.get("wrong_outputs") and not self.options.check.run:
            raise CheckError("its outputs were wrong when it was exported. Leave out check.run to see how.")
        if self._is_in_library_folder():
            check_data_file(path)
        return check_file(self._settings(materials), materials, path, details)

    def check_plan(self, materials: Materials, path: Path, details: Details) -> CheckPlan:
        explain = partial(self._explain_mismatch, materials, path, details)
        plan = super().check_plan(materials, path, details)
        return replace(plan, explain_mismatch=explain, rounds_scale_factors=True)

    def _explain_mismatch(self, materials: Materials, path: Path, details: Details, inputs: Tensors) -> str:
        from weightsmith.checks.verdicts import Thresholds
        from weightsmith.formats.onnx.divergence import locate_divergence
        from weightsmith.formats.onnx.export import low_precision_hint
        from weightsmith.formats.onnx.float16.ranges import locate_range_fault

        sentences = [low_precision_hint(materials.model())]
        if self.may_run_in_float16():
            sentences.append(locate_range_fault(path, inputs, self.job.spec.threads))
        # Quantizing and pruning change every layer's output, so finding the first that differs wouldn't help.
        if not self.is_lossy():
            tolerance = Thresholds(self.options.check, precisions=self.job.precisions).tolerance
            sentences.append(locate_divergence(materials.model(), path, inputs, tolerance or 0.0))
        sentences.append(self._mismatch_remedy(details))
        return " ".join(sentence for sentence in sentences if sentence)

    def _mismatch_remedy(self, details: Details) -> str:
        if self._chain.inherited("dtype") == "float16":
            return "keep_dtype keeps a layer in float32."
        if self.is_lossy():
            return ""
        if self._chain.exported("exporter") != "auto":
            return "`exporter: auto` would try the other exporter too."
        if details["rejected"]:
            return f"It was exported by {details['exporter']}; the other exporter did no better."
        return ""

    # `weightsmith bench` and `weightsmith tune`.

    def timed_on(self, device: str) -> str:
        from weightsmith.formats.onnx.runtime import device_of_runtime

        return device_of_runtime(device)

    @contextmanager
    def timed(self, materials: Materials, path: Path, details: Details) -> Iterator[Loaded]:
        from weightsmith.formats.onnx.runtime import open_session

        session = open_session(path, self.job.spec.threads, device=materials.session().machine.device)
        names = [port.name for port in session.get_inputs()]

        def run(inputs: Tensors) -> Any:
            feed = {name: tensor.numpy() for name, tensor in zip(names, inputs.values(), strict=True)}
            return session.run(None, feed)

        yield run

    def search_space(self) -> OnnxSpace:
        return OnnxSpace(self.options, self._chain.allows_int4())
