"""Opening a quantized folder for the checks, as its consumer gets it."""

from pathlib import Path
from typing import Any

import torch

from weightsmith.errors import CheckError, listing
from weightsmith.models.kinds.base import Opened
from weightsmith.models.kinds.transformers.loading import PretrainedLoader
from weightsmith.models.streaming.tensor import compute_by_rows


def open_quantized(loader: PretrainedLoader, path: Path, attention: str | None) -> Opened:
    """The model as it is after its first call, which unpacks the weights of compressed-tensors.

    Its layers still round their inputs, if the scheme says so.
    """
    try:
        opened = loader.reopen(path, None, attention)
    except AttributeError as error:
        if "has no attribute 'weight'" not in str(error):
            raise
        raise CheckError(
            f"transformers can't load this architecture with packed weights ({error}). "
            "`quantize: fp8` packs none."
        ) from error
    _refuse_misfits(opened)
    model: Any = opened.module
    if not hasattr(model, "ct_decompress_hook"):
        return opened
    if model.config.is_encoder_decoder:
        raise CheckError(
            "transformers can't generate with a quantized encoder-decoder model: it calls the encoder before "
            "it has unpacked the weights. Use format onnx, or for another server set `check: {run: false}`."
        )
    # The hook would also wrap every module for offloading, which hides its weights from the checks.
    model.hf_quantizer.compressor.remove_decompression_hook(model)
    for module in model.modules():
        _unpack(module)
    return opened


def _unpack(module: Any) -> None:
    """Have the library unpack a layer. It would take many times the memory of a streamed weight at once."""
    from compressed_tensors.compressors import BaseCompressor, decompress_module

    stored = dict(module.named_parameters(recurse=False))
    decompress_module(module)
    # A zero point or an order of the columns has no rows to take.
    if stored.keys() - {"bias"} != {"weight_packed", "weight_scale", "weight_shape"}:
        return
    if stored["weight_scale"].shape[:1] != module.weight.shape[:-1]:
        return
    scheme, width = module.quantization_scheme, module.weight.shape[-1]
    compressor = BaseCompressor.get_value_from_registry(scheme.format.value)

    def unpack_rows(packed: torch.Tensor, scale: torch.Tensor) -> Any:
        state = {
            "weight_packed": packed,
            "weight_scale": scale,
            "weight_shape": torch.tensor([len(packed), width]),
        }
        return compressor.decompress(state, scheme)["weight"]

    compute_by_rows(module.weight, unpack_rows, stored["weight_packed"], stored["weight_scale"])


def _refuse_misfits(opened: Opened) -> None:
    """Raise CheckError if config.json and the tensors disagree on which layers are quantized."""
    for problem, names in (("has no use for", opened.unexpected), ("misses", opened.missing)):
        if parts := [name for name in names if ".weight_" in name]:
            raise CheckError(f"transformers {problem} {listing(parts, 3)}: see `ignore` in its config.json")
