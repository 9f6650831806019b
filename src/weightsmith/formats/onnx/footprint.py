"""How much memory onnxruntime takes to load a file."""

from pathlib import Path

from weightsmith.formats.onnx import files


def loading_bytes(path: Path) -> int:
    """It copies one weight at a time, but first rewrites all kernels and folds all transposes."""
    sizes = {value: tensor.nbytes for value, tensor in files.initializers(files.load(path))}
    rewritten = (
        size
        for value, size in sizes.items()
        if any(node.op_type in ("Conv", "Transpose") for node in value.consumers())
    )
    return sum(sizes.values()) + sum(rewritten) + max(sizes.values(), default=0)
