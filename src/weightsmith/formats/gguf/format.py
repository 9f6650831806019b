"""The format's keys, and the steps from a transformers model to a checked file."""

from __future__ import annotations

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details, Format, Uses
from weightsmith.formats.gguf import llama_cpp
from weightsmith.formats.gguf.viewer import GgufViewer
from weightsmith.formats.search_space import SearchSpace
from weightsmith.schema.artifact import CAST_KEYS, SIGNATURE_KEYS, ArtifactOptions
from weightsmith.schema.base import doc
from weightsmith.storage.libraries import library_version

if TYPE_CHECKING:
    from weightsmith.formats.gguf.architecture import Architecture
    from weightsmith.formats.gguf.tensors import Tensors
    from weightsmith.formats.materials import Materials

# From the smallest file to the largest.
Quantize = Literal[
    "q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "iq4_nl", "q4_0", "q4_k_s", "q4_k_m", "q4_1",
    "q5_0", "q5_k_s", "q5_k_m", "q5_1", "q6_k", "q8_0",
]  # fmt: skip
# The gguf package computes these, in blocks of 32. The others go through llama-quantize.
_STREAMED = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0")
_BLOCK = 32


class GgufOptions(ArtifactOptions, frozen=True, kw_only=True):
    quantize: Annotated[Quantize | None, doc("The quantized type. K and IQ types need llama.cpp.")] = None


@dataclass(frozen=True)
class Conversion:
    architecture: Architecture
    metadata: dict[str, Any]
    tensors: Tensors


class GgufFormat(Format[GgufOptions]):
    options_type = GgufOptions
    suffix = ".gguf"
    viewer = GgufViewer
    requires = ("gguf",)
    honours = frozenset(CAST_KEYS)
    is_renamable = True
    compares_by_itself = True

    _conversion: Conversion | None = None

    def validate(self) -> None:
        options = self.options
        if self.job.spec.kind_name != "transformers":
            raise WeightsmithError("format gguf needs the recipe to have `kind: transformers`")
        self.refuse_keys(SIGNATURE_KEYS, "llama.cpp decides how the model is called")
        if options.quantize:
            self.refuse_keys(("dtype", "on_overflow"), "quantize sets the tensors' types")
        elif not options.dtype:
            self.refuse_keys(("keep_dtype", "on_overflow"), "nothing is cast without dtype or quantize")
        if options.check.accuracy_drop is not None:
            raise WeightsmithError("a language model has no labels: use check.top1, tolerance or metric")

    def uses(self) -> Uses:
        return Uses(kind=True)

    def libraries(self) -> tuple[str, ...]:
        return (*super().libraries(), "numkong")

    def implied_files(self, root: Path) -> dict[str, Path]:
        return llama_cpp.program_files(llama_cpp.QUANTIZE) if self._needs_program else {}

    def implied_check_files(self, root: Path) -> dict[str, Path | None]:
        programs = (llama_cpp.TOKENIZE, llama_cpp.RESULTS)
        return {**dict.fromkeys(programs), **llama_cpp.program_files(*programs)}

    def fingerprint(self, materials: Materials) -> dict[str, str]:
        if "tokenizer.json" in materials.kind().source.files:
            return {}
        return {"the transformers that converts the tokenizer": library_version("transformers") or ""}

    def can_run(self) -> bool:
        return True

    def is_lossy(self) -> bool:
        return self.options.quantize is not None or super().is_lossy()

    def search_space(self) -> SearchSpace:
        types = get_args(Quantize) if llama_cpp.program_files(llama_cpp.QUANTIZE) else _STREAMED
        plain: dict[str, Any] = {"quantize": None, "dtype": None, "keep_dtype": [], "on_overflow": "error"}
        space = SearchSpace(plain, [{"quantize": each} for each in types])
        space.goals = ("size",)
        return space

    def write(self, materials: Materials, path: Path) -> Details:
        from weightsmith.formats.gguf.files import open_gguf, type_counts
        from weightsmith.formats.gguf.writer import write_gguf

        if self._needs_program and not llama_cpp.program_files(llama_cpp.QUANTIZE):
            raise WeightsmithError(
                f"quantize: {self.options.quantize} needs {llama_cpp.QUANTIZE}. {llama_cpp.INSTALL}\n"
                f"  These need no program: {', '.join(_STREAMED)}."
            )
        self._conversion = None
        made = self._converted(materials)
        metadata, weights = made.metadata | self._file_type(made.tensors), made.tensors.weights
        materials.progress("writing")
        if self._needs_program:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                write_gguf(plain := Path(folder, "plain.gguf"), metadata, weights, {}, materials.threads)
                materials.progress("quantizing")
                self._quantize(plain, path, made.tensors, materials.threads)
            types = type_counts(open_gguf(path))
        else:
            quantized = self._streamed_types(made.tensors)
            write_gguf(path, metadata, weights, quantized, materials.threads)
            stored = [quantized.get(name, tensor.dtype.name) for name, tensor in weights.items()]
            types = {each: stored.count(each) for each in sorted(set(stored))}
        return {
            "architecture": made.architecture.name,
            "context_length": made.architecture.context,
            "tokenizer": {key: metadata[f"tokenizer.ggml.{key}"] for key in ("model", "pre")},
            "types": types,
            "cast": made.tensors.cast.details(),
        }

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.formats.gguf.check import check_outputs, read_back

        made = self._converted(materials)
        results = read_back(path, made.metadata, made.tensors.weights, self.is_lossy(), materials.threads)
        return results | check_outputs(self, materials, path, details)

    def summary(self, details: Details) -> str:
        from weightsmith.transforms.cast import describe_cast

        return ", ".join(filter(None, [self.options.quantize, describe_cast(details["cast"])]))

    @property
    def _needs_program(self) -> bool:
        return self.options.quantize not in (None, *_STREAMED)

    def _converted(self, materials: Materials) -> Conversion:
        from weightsmith.errors import missing_extra
        from weightsmith.models.kinds.transformers.kind import TransformersKind

        if library_version("gguf") is None:
            raise missing_extra("format gguf", "gguf", "gguf")
        from weightsmith.formats.gguf.architecture import architecture_of
        from weightsmith.formats.gguf.tensors import converted
        from weightsmith.formats.gguf.tokenizer import read_tokenizer, tokenizer_metadata

        if self._conversion is None:
            kind = materials.kind()
            assert isinstance(kind, TransformersKind)
            model = architecture_of(config := kind.config())
            metadata = model.metadata | tokenizer_metadata(read_tokenizer(kind), config, model.vocabulary)
            tensors = converted(materials.weights(), model, self.options, materials.threads)
            self._conversion = Conversion(model, metadata, tensors)
        return self._conversion

    def _file_type(self, tensors: Tensors) -> dict[str, int]:
        import gguf

        from weightsmith.formats.gguf.tensors import FLOAT_TYPES
        from weightsmith.models.kinds.transformers.files import main_dtype

        name = FLOAT_TYPES[main_dtype(tensors.weights) or "float32"]
        if self.options.quantize in _STREAMED:
            name = str(self.options.quantize).upper()
        return {
            gguf.Keys.General.FILE_TYPE: gguf.LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"],
            gguf.Keys.General.QUANTIZATION_VERSION: gguf.GGML_QUANT_VERSION,
        }

    def _streamed_types(self, tensors: Tensors) -> dict[str, str]:
        from weightsmith.formats.gguf.tensors import EMBEDDINGS, HEAD

        if not (wanted := self.options.quantize):
            return {}
        # The head's error goes straight into the logits, so it keeps eight bits.
        head = HEAD if HEAD in tensors.weights else EMBEDDINGS
        return {
            name: "q8_0" if name == head else wanted
            for name, tensor in tensors.weights.items()
            if len(tensor.shape) > 1 and tensor.shape[-1] % _BLOCK == 0 and name not in tensors.kept
        }

    def _quantize(self, plain: Path, path: Path, tensors: Tensors, threads: int | None) -> None:
        from weightsmith.formats.gguf.tensors import EMBEDDINGS, FLOAT_TYPES, HEAD

        flags, arguments = {EMBEDDINGS: "--token-embedding-type", HEAD: "--output-tensor-type"}, []
        for name in tensors.kept:
            type_ = FLOAT_TYPES[tensors.weights[name].dtype.name].lower()
            arguments += (
                [flags[name], type_] if name in flags else ["--tensor-type", f"{re.escape(name)}={type_}"]
            )
        llama_cpp.run(llama_cpp.QUANTIZE, [*arguments, plain, path, self.options.quantize, threads or 0])
