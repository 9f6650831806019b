"""The GPTQ recipe of docs/formats/native.md, and our folders beside those of llm-compressor."""

import json

import pytest
import torch
from llmcompressor import model_free_ptq
from safetensors.torch import load_file

from tests.kinds.test_quantized import LLAMA, PRESETS, WIDE, artifact, save_calm
from tests.kinds.tiny import save, staged
from tests.test_docs import follow


def test_the_gptq_recipe_of_the_docs(project):
    save_calm(project.root, LLAMA, **WIDE)
    (project / "hf").rename(project / "model")
    project.write("calibration.txt", "".join(f"Sample {n} is {n * n} long.\n" for n in range(16)))
    follow("docs/formats/native.md", project, env={"HF_HUB_OFFLINE": "1"})

    config = json.loads((project / "artifacts/chat/gptq/config.json").read_text())
    assert config["quantization_config"]["format"] == "pack-quantized"
    assert 0.02 < project.manifest("chat:gptq")["checks"]["outputs"]["error"] < 0.3
    assert project.doit(env={"HF_HUB_OFFLINE": "1"}).outcomes == {}


@pytest.mark.parametrize("scheme", PRESETS)
def test_our_tensors_are_those_of_model_free_ptq(tmp_path, scheme):
    save(tmp_path / "hf", LLAMA, **WIDE).bfloat16().save_pretrained(tmp_path / "hf")
    ignore = ["model.embed_tokens", "lm_head"]
    model_free_ptq(tmp_path / "hf", tmp_path / "theirs", PRESETS[scheme], ignore=ignore, device="cpu")
    theirs = load_file(tmp_path / "theirs/model.safetensors")
    ours = load_file(staged(tmp_path, artifact(scheme)).path / "model.safetensors")
    assert sorted(ours) == sorted(theirs)
    for name, tensor in theirs.items():
        assert torch.equal(ours[name].view(torch.uint8), tensor.view(torch.uint8)), name
