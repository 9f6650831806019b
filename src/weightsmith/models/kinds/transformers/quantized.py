"""Opening a quantized folder for the checks, as its consumer gets it."""

from pathlib import Path
from typing import Any

from weightsmith.errors import CheckError, listing
from weightsmith.models.kinds.base import Opened
from weightsmith.models.kinds.transformers.loading import PretrainedLoader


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
    from compressed_tensors.compressors import decompress_module

    # The hook would also wrap every module for offloading, which hides its weights from the checks.
    model.hf_quantizer.compressor.remove_decompression_hook(model)
    for module in model.modules():
        decompress_module(module)
    return opened


def _refuse_misfits(opened: Opened) -> None:
    """Raise CheckError if config.json and the tensors disagree on which layers are quantized."""
    for problem, names in (("has no use for", opened.unexpected), ("misses", opened.missing)):
        if parts := [name for name in names if ".weight_" in name]:
            raise CheckError(f"transformers {problem} {listing(parts, 3)}: see `ignore` in its config.json")
