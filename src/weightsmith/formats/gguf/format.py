"""The format's keys, and the steps from a transformers model to a checked file."""

from __future__ import annotations

import dataclasses
import re
import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from weightsmith.checks.plan import CheckPlan
from weightsmith.errors import NeedsModelError, WeightsmithError
from weightsmith.formats.base import Details, Format, TimingProgram, Uses
from weightsmith.formats.gguf import llama_cpp
from weightsmith.formats.gguf.viewer import GgufViewer
from weightsmith.formats.search_space import SearchSpace
from weightsmith.schema.artifact import CAST_KEYS, SIGNATURE_KEYS, ArtifactOptions
from weightsmith.schema.base import doc
from weightsmith.storage.libraries import library_version

if TYPE_CHECKING:
    from weightsmith.formats.gguf.architecture import Architecture
    from weightsmith.formats.gguf.tensors import GgufTensors
    from weightsmith.formats.materials import Materials
    from weightsmith.models.kinds.base import ModelKind

# From the smallest file to the largest.
Quantize = Literal[
    "q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "iq4_xs", "iq4_nl", "q4_0", "q4_k_s", "q4_k_m", "q4_1",
    "q5_0", "q5_k_s", "q5_k_m", "q5_1", "q6_k", "q8_0",
]  # fmt: skip
# The gguf package computes these, in blocks of 32. The others go through llama-quantize.
_STREAMED = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0")
_BLOCK = 32


class GgufOptions(ArtifactOptions, frozen=True, kw_only=True):
    """The keys of `format: gguf`."""

    quantize: Annotated[Quantize | None, doc("The quantized type. K and IQ types need llama.cpp.")] = None


@dataclass(frozen=True)
class GgufConversion:
    """What the file should hold, before any quantizing."""

    architecture: Architecture
    metadata: dict[str, Any]
    tensors: GgufTensors
    # The settings of added tokens that llama.cpp doesn't follow, by token.
    ignored_settings: dict[str, list[str]]


class GgufFormat(Format[GgufOptions]):
    """Converts a transformers model without torch, and checks the file's logits in llama.cpp."""

    options_type = GgufOptions
    suffix = ".gguf"
    viewer = GgufViewer
    requires = ("gguf",)
    honours = frozenset(CAST_KEYS)
    is_renamable = True
    compares_by_itself = True

    # `write` keeps it for `check`.
    _conversion: GgufConversion | None = None

    @classmethod
    def suggested(cls, kind: ModelKind[Any]) -> dict[str, Any] | None:
        """For a chat model whose architecture and tokenizer llama.cpp has."""
        from weightsmith.models.kinds.transformers.kind import TransformersKind

        if library_version("gguf") is None or not isinstance(kind, TransformersKind):
            return None
        from weightsmith.formats.gguf.architecture import architecture_of, text_config
        from weightsmith.formats.gguf.tokenizer import read_tokenizer, tokenizer_metadata

        try:
            config = kind.config()
            rows = architecture_of(config).vocabulary
            tokenizer = read_tokenizer(kind, rows)
            # The adapter may bring rows for tokens that it added.
            added = (token["id"] + 1 for token in tokenizer.spec["added_tokens"])
            metadata = tokenizer_metadata(tokenizer, text_config(config), max(rows, *added, 0))
        except WeightsmithError:
            return None
        return {"dtype": "float16"} if "tokenizer.chat_template" in metadata else None

    def validate(self) -> None:
        options = self.options
        if self.job.spec.kind_name != "transformers":
            raise NeedsModelError("format gguf needs the recipe to have `kind: transformers`")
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
        if not self._needs_program:
            return {}
        return llama_cpp.program_files(llama_cpp.QUANTIZE)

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

    def timing_program(self, path: Path) -> TimingProgram:
        from weightsmith.formats.gguf.timing import Generation, LlamaBench

        return LlamaBench(path, Generation.of(self.job.spec), self.job.spec.threads)

    def search_space(self) -> SearchSpace:
        types = get_args(Quantize) if llama_cpp.program_files(llama_cpp.QUANTIZE) else _STREAMED
        plain: dict[str, Any] = {"quantize": None, "dtype": None, "keep_dtype": [], "on_overflow": "error"}
        space = SearchSpace(plain, [{"quantize": name} for name in types])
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
        conversion = self._convert(materials)
        metadata = conversion.metadata | self._file_type(conversion.tensors)
        weights = conversion.tensors.weights
        materials.progress("writing")
        if self._needs_program:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                plain = Path(folder, "plain.gguf")
                write_gguf(plain, metadata, weights, {}, materials.threads)
                materials.progress("quantizing")
                self._quantize(plain, path, conversion.tensors, materials.threads)
            types = type_counts(open_gguf(path))
        else:
            quantized = self._streamed_types(conversion.tensors)
            write_gguf(path, metadata, weights, quantized, materials.threads)
            counts = Counter(quantized.get(name, tensor.dtype.name) for name, tensor in weights.items())
            types = dict(sorted(counts.items()))
        details = {
            "architecture": conversion.architecture.name,
            "context_length": conversion.architecture.context,
            "tokenizer": {key: metadata[f"tokenizer.ggml.{key}"] for key in ("model", "pre")},
            "types": types,
            "cast": conversion.tensors.cast.details(),
        }
        if conversion.architecture.has_vision:
            details["text_only"] = True
        return details

    def check(self, materials: Materials, path: Path, details: Details) -> Details:
        from weightsmith.formats.gguf.check import read_back
        from weightsmith.formats.gguf.token_check import report_ignored_settings

        conversion = self._convert(materials)
        report_ignored_settings(materials, conversion.ignored_settings)
        weights = conversion.tensors.weights
        return read_back(path, conversion.metadata, weights, self.is_lossy(), materials.threads)

    def check_plan(self, materials: Materials, path: Path, details: Details) -> CheckPlan:
        from weightsmith.formats.gguf.check import compare_logits

        plan = super().check_plan(materials, path, details)
        model = self._convert(materials).architecture
        compare = partial(compare_logits, plan, materials, path, details, model)
        return dataclasses.replace(plan, compare=compare)

    def summary(self, details: Details) -> str:
        from weightsmith.transforms.cast import describe_cast

        parts = [self.options.quantize, describe_cast(details["cast"])]
        if details.get("text_only"):
            parts.append("without the vision model")
        return ", ".join(filter(None, parts))

    @property
    def _needs_program(self) -> bool:
        """Whether only llama-quantize can make the type."""
        return self.options.quantize not in (None, *_STREAMED)

    def _convert(self, materials: Materials) -> GgufConversion:
        from weightsmith.errors import missing_extra
        from weightsmith.models.kinds.transformers.kind import TransformersKind

        if library_version("gguf") is None:
            raise missing_extra("format gguf", "gguf", "gguf")
        from weightsmith.formats.gguf.added_tokens import ignored_settings
        from weightsmith.formats.gguf.architecture import architecture_of, text_config
        from weightsmith.formats.gguf.tensors import convert_tensors
        from weightsmith.formats.gguf.tokenizer import read_tokenizer, tokenizer_metadata

        if self._conversion is None:
            kind = materials.kind()
            assert isinstance(kind, TransformersKind)
            config = kind.config()
            model = architecture_of(config)
            tokenizer = read_tokenizer(kind, model.vocabulary)
            metadata = model.metadata | tokenizer_metadata(tokenizer, text_config(config), model.vocabulary)
            tensors = convert_tensors(materials.weights(), model, self.options, materials.threads)
            self._conversion = GgufConversion(model, metadata, tensors, ignored_settings(tokenizer.spec))
        return self._conversion

    def _file_type(self, tensors: GgufTensors) -> dict[str, int]:
        """The metadata that names the file's main type. llama-quantize replaces it with its own."""
        import gguf

        from weightsmith.formats.gguf.tensors import FLOAT_TYPES
        from weightsmith.models.kinds.transformers.files import main_dtype

        name = FLOAT_TYPES[main_dtype(tensors.weights) or "float32"]
        if self.options.quantize in _STREAMED:
            name = str(self.options.quantize).upper()
        file_type = "ALL_F32" if name == "F32" else f"MOSTLY_{name}"
        return {
            gguf.Keys.General.FILE_TYPE: gguf.LlamaFileType[file_type],
            gguf.Keys.General.QUANTIZATION_VERSION: gguf.GGML_QUANT_VERSION,
        }

    def _streamed_types(self, tensors: GgufTensors) -> dict[str, str]:
        """The type of each tensor that is quantized as it is written."""
        from weightsmith.formats.gguf.tensors import EMBEDDINGS, HEAD, needs_float32

        if not self.options.quantize:
            return {}
        types: dict[str, str] = {
            name: self.options.quantize
            for name, tensor in tensors.weights.items()
            if not needs_float32(name, tensor) and tensor.shape[-1] % _BLOCK == 0 and name not in tensors.kept
        }
        # The head's error goes straight into the logits, so it keeps eight bits.
        head = HEAD if HEAD in tensors.weights else EMBEDDINGS
        if head in types:
            types[head] = "q8_0"
        return types

    def _quantize(self, plain: Path, path: Path, tensors: GgufTensors, threads: int | None) -> None:
        """Have llama-quantize make `path` from the unquantized file `plain`."""
        from weightsmith.formats.gguf.tensors import EMBEDDINGS, FLOAT_TYPES, HEAD

        arguments = []
        for name in tensors.kept:
            type_ = FLOAT_TYPES[tensors.weights[name].dtype.name].lower()
            if name == EMBEDDINGS:
                arguments += ["--token-embedding-type", type_]
            elif name == HEAD:
                arguments += ["--output-tensor-type", type_]
            else:
                arguments += ["--tensor-type", f"{re.escape(name)}={type_}"]
        llama_cpp.run(llama_cpp.QUANTIZE, [*arguments, plain, path, self.options.quantize, threads or 0])
