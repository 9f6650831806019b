"""An artifact's least size is never more than its real one, and near it for a file of weights."""

import pytest
import torch

from tests.formats.gguf import models as chat
from tests.staging import Staged
from weightsmith.formats.sizes import least_size
from weightsmith.storage.paths import files_under


def share_of_real_size(root, recipe, artifact):
    built = Staged(root, recipe | {"artifacts": {"out": artifact}})
    files = [built.path / name for name in files_under(built.path)] or [built.path]
    least = least_size(built.artifact.format, built.artifact.materials)
    return least / sum(file.stat().st_size for file in files)


@pytest.mark.parametrize(
    ("artifact", "at_least"),
    [
        ({"format": "torch"}, 0.9),
        ({"format": "torch", "dtype": "float16", "drop": ["steps"]}, 0.9),
        ({"format": "torch", "dtype": "float32", "keep_dtype": ["half"]}, 0.9),
        ({"format": "safetensors", "dtype": "bfloat16"}, 0.7),
        ({"format": "sparse"}, 0),
    ],
)
def test_weights(tmp_path, artifact, at_least):
    tied = torch.zeros(100, 100)
    weights = {"a": tied, "b": tied, "half": torch.zeros(200, 100).half(), "steps": torch.zeros(999).long()}
    torch.save(weights, tmp_path / "net.pt")
    assert at_least <= share_of_real_size(tmp_path, {"source": {"path": "net.pt"}}, artifact) <= 1


@pytest.mark.parametrize(
    "artifact",
    [{"format": "native"}, {"format": "native", "quantize": "fp8"}, {"format": "gguf", "quantize": "q4_0"}],
)
def test_a_language_model(tmp_path, artifact):
    chat.save(tmp_path)
    recipe = {"source": {"path": "hf"}, "kind": "transformers"}
    assert 0.1 < share_of_real_size(tmp_path, recipe, artifact) <= 1
