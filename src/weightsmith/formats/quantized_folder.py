"""`quantize` on `format: native`: a transformers folder in the layout of compressed-tensors."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.checkpoints.search.quantized import packed_weights, scaled_weights
from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.formats.materials import Materials
from weightsmith.models.kinds.transformers import files
from weightsmith.models.kinds.transformers.kind import TransformersKind
from weightsmith.models.kinds.transformers.known_layers import LinearLayers, Shape, known_layers
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted
from weightsmith.toolchains.toolchain import ask_model_process, quiet_answer
from weightsmith.transforms.quantize import EPSILONS, SCHEMES, Scheme, quantize
from weightsmith.transforms.scale_layouts import quantization_config
from weightsmith.transforms.select import matching

# The version of compressed-tensors whose layout this is. The installed one has no say in the bytes.
_LAYOUT_VERSION = "0.21.0"
# Servers such as vLLM join these neighbours into one matrix, and refuse them unless they are stored alike.
_FUSED_BY_SERVERS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)


@dataclass(frozen=True)
class QuantizedFolder:
    """What a quantized folder holds."""

    weights: Weights
    # The values that its config.json gets.
    config: dict[str, Any]
    # For the name of each quantized matrix, that of its scales.
    scales: dict[str, str]
    # JSON data for the manifest.
    details: dict[str, Any]

    def check_config(self, folder: Path) -> None:
        """Raise CheckError unless the folder's config.json describes these weights."""
        written = files.read_config(folder / files.CONFIG)
        for key, value in self.config.items():
            if written.get(key) != value:
                raise CheckError(f"read back, the {key} in its {files.CONFIG} does not describe its weights")


def quantized_folder(weights: Weights, scheme_name: str, materials: Materials) -> QuantizedFolder:
    """Choose the layers, and quantize them lazily. `weights` are already cast."""
    kind = materials.kind()
    assert isinstance(kind, TransformersKind)
    _refuse_quantized(materials.weights(), kind.config())
    scheme = SCHEMES[scheme_name]
    layers = _layers(kind, {name: tensor.shape for name, tensor in weights.items()})
    kept = _with_fused(matching(weights, materials.options.keep_dtype), layers.weights)
    uneven = [name for name in layers.weights if weights[name].shape[1] % (scheme.group_size or 1)]
    spared = kept.union(uneven)
    chosen = {name: weights[name] for name in layers.weights if name not in spared}
    _refuse_choice(chosen, layers, uneven, scheme)
    if unasked := [name for name in uneven if name not in kept]:
        materials.warn(
            "left-in-float",
            f"{counted(len(unasked), 'weight')} ({listing(unasked, 2)}) stay unquantized, because "
            f"{scheme_name} needs a width that is a multiple of {scheme.group_size}. fp8 takes any width.",
        )

    tensors: dict[str, Tensor] = {}
    scales = {}
    for name, tensor in weights.items():
        if name in chosen:
            parts = quantize(name, tensor, scheme)
            codes_name, scales_name, *_ = parts
            scales[codes_name] = scales_name
            tensors |= parts
        else:
            tensors[name] = tensor

    ignored = set(layers.ignored)
    for name in spared:
        ignored |= {layers.weights[name], name.removesuffix(".weight")}
    share = sum(tensor.size for tensor in chosen.values()) / sum(tensor.size for tensor in weights.values())
    return QuantizedFolder(
        weights.with_tensors(tensors),
        {"dtype": files.main_dtype(weights), "quantization_config": _config(scheme, sorted(ignored))},
        scales,
        {"mode": scheme_name, "share": round(share, 4), "layers": len(chosen), "spared": sorted(spared)},
    )


def _refuse_quantized(weights: Weights, config: dict[str, Any]) -> None:
    if quantization_config(config) or scaled_weights(weights) or packed_weights(weights):
        raise WeightsmithError(
            "quantize: the model's weights are quantized already. Use the checkpoint from before that. "
            "If they have 8 bits and are not packed, `source.fold: [scales]` gives their plain values."
        )


def _with_fused(names: Collection[str], weights: Collection[str]) -> set[str]:
    """Those of `weights` that are among the names, or that a server joins with one that is."""
    found = set(names)
    for name in names:
        parent, _, module = name.removesuffix(".weight").rpartition(".")
        for group in _FUSED_BY_SERVERS:
            if module in group:
                found.update(f"{parent}.{other}.weight" for other in group)
    return found.intersection(weights)


def _refuse_choice(
    chosen: dict[str, Tensor], layers: LinearLayers, uneven: list[str], scheme: Scheme
) -> None:
    """Refuse to write a folder that has nothing quantized, or that its loader would get wrong."""
    too_narrow = f"is no multiple of {scheme.group_size}. `quantize: fp8` takes any width."
    if not layers.weights:
        raise WeightsmithError(
            "quantize: the model's body has no Linear layer, and compressed-tensors takes no others, "
            "such as GPT-2's Conv1D. Use `dtype`, or format onnx."
        )
    for name in layers.experts:
        if name in uneven:
            raise WeightsmithError(
                f"quantize: all experts must be quantized, and the width of '{name}' {too_narrow}"
            )
        if name not in chosen:
            raise WeightsmithError(
                f"keep_dtype: '{name}' is an expert's, and loaders need all experts quantized. "
                "Write a glob that leaves them out."
            )
    if len(uneven) == len(layers.weights):
        raise WeightsmithError(f"quantize: the width of each Linear layer {too_narrow}")
    if not chosen:
        raise WeightsmithError("keep_dtype leaves no layer to quantize")
    for name, tensor in chosen.items():
        if tensor.dtype.name not in EPSILONS:
            raise WeightsmithError(f"quantize: '{name}' is {tensor.dtype}. Set `dtype: bfloat16` too.")


def _config(scheme: Scheme, ignored: list[str]) -> dict[str, Any]:
    """The quantization_config, with the keys that compressed-tensors writes."""
    weights = {
        "dynamic": False,
        "group_size": scheme.group_size,
        "num_bits": scheme.bits,
        "strategy": "group" if scheme.group_size else "channel",
        "symmetric": True,
        "type": scheme.type,
    }
    format_ = "pack-quantized"
    inputs = None
    if scheme.type == "float":
        format_ = "float-quantized"
        inputs = weights | {"dynamic": True, "strategy": "token"}
    group = {
        "format": format_,
        "input_activations": inputs,
        "output_activations": None,
        "targets": ["Linear"],
        "weights": weights,
    }
    return {
        "config_groups": {"group_0": group},
        "format": format_,
        "global_compression_ratio": None,
        "ignore": ignored,
        "kv_cache_scheme": None,
        "moe_sparsity_config": None,
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "sparsity_config": {},
        "transform_config": {},
        "version": _LAYOUT_VERSION,
    }


def _layers(kind: TransformersKind, stored: dict[str, Shape]) -> LinearLayers:
    """The model's layers. A process that is free of the library starts another to ask it."""
    if kind.task in (None, "text-generation") and (known := known_layers(kind.config(), stored)):
        return known
    kind.require_libraries()
    question = {
        "folder": str(kind.configured_folder(kind.config())),
        "task": kind.task,
        "trust_remote_code": kind.options.trust_remote_code,
        "stored": stored,
    }
    # The model's own code runs only in a worker, or in a process of its own.
    if "transformers" in sys.modules and not kind.options.trust_remote_code:
        return _ask_library(**question)  # type: ignore[arg-type]
    return msgspec.convert(ask_model_process(_answer, **question), LinearLayers)


def _answer(**question: Any) -> Any:
    """In a new process: the layers as plain data, or an error's message."""
    return quiet_answer(lambda: msgspec.to_builtins(_ask_library(**question)))


def _ask_library(
    folder: str, task: str | None, trust_remote_code: bool, stored: dict[str, Shape]
) -> LinearLayers:
    from weightsmith.models.kinds.transformers.linear_layers import linear_layers
    from weightsmith.models.kinds.transformers.loading import PretrainedLoader

    loader = PretrainedLoader(Path(folder), task, trust_remote_code)
    with loader.library_errors("making the model"):
        return linear_layers(loader, stored)
