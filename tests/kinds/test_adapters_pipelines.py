"""LoRA files merged into a pipeline. The oracle is its own `load_lora_weights` and `fuse_lora`."""

import dataclasses

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.kinds import lora_files, pipelines
from tests.kinds.lora_files import LINEAR_LAYER, kohya, layers_of, matrices
from tests.staging import Staged
from weightsmith.checks.source import library_findings
from weightsmith.errors import WeightsmithError
from weightsmith.transforms.lora.diffusion import DiffusionLora

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]
ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")


def text_layers(encoder):
    """Under the names of transformers 4, which LoRA files have."""
    layers = layers_of(encoder, "q_proj", "out_proj", "fc1")
    return {f"text_model.{name.removeprefix('text_model.')}": shape for name, shape in layers.items()}


def merged(root, lora="lora.safetensors"):
    source = {"path": "pipeline", "lora": lora}
    kind = {"name": "diffusers", "arguments": {"num_inference_steps": 1, "height": 16, "width": 16}}
    artifacts = {"out": {"format": "native", "check": {"samples": 1}}}
    return Staged(root, {"source": source, "kind": kind, "artifacts": artifacts})


def source_findings(built):
    materials = built.materials
    return library_findings(materials.session(), materials.source(), built.job.spec, built.root)


def fuse(pipeline, file, components, scale=1.0):
    pipeline.load_lora_weights(file)
    pipeline.fuse_lora(components=components, lora_scale=scale)
    pipeline.unload_lora_weights()


def assert_same(built, pipeline):
    shipped = diffusers.DiffusionPipeline.from_pretrained(built.path)
    for name, component in pipeline.components.items():
        if isinstance(component, torch.nn.Module):
            found = getattr(shipped, name).state_dict()
            torch.testing.assert_close(found, component.state_dict(), atol=1e-6, rtol=1e-5)


def test_a_text_encoder_is_merged_under_its_older_names_on_disk(tmp_path):
    pipeline = pipelines.stable_diffusion()
    pipeline.save_pretrained(tmp_path / "pipeline")
    file = tmp_path / "pipeline/text_encoder/model.safetensors"
    stored = {
        "text_model." + name.removeprefix("text_model."): each for name, each in load_file(file).items()
    }
    save_file(stored, file, {"format": "pt"})
    text = text_layers(pipeline.text_encoder)
    first = matrices(layers_of(pipeline.unet, "to_q"), "unet.") | matrices(
        text, "text_encoder.", LINEAR_LAYER
    )
    second = kohya(layers_of(pipeline.unet, *ATTENTION, "conv1")) | kohya(text, "lora_te_", rank=4, alpha=3.0)
    lora = []
    for name, tensors, scale in (("a.safetensors", first, 1.0), ("b.safetensors", second, 0.6)):
        fuse(pipeline, lora_files.save(tmp_path / name, tensors), ["unet", "text_encoder"], scale)
        lora.append({"path": name, "scale": scale})
    built = merged(tmp_path, lora)
    assert_same(built, pipeline)
    assert not source_findings(built)


def test_kohyas_file_for_sdxl_changes_three_components(tmp_path):
    pipeline = pipelines.sdxl()
    pipeline.save_pretrained(tmp_path / "pipeline")
    blocks = {
        "input_blocks.3.1.transformer_blocks.0.attn2.to_k": (16, 24),
        "input_blocks.2.0.op": (16, 16, 3, 3),
        "middle_block.1.proj_in": (16, 16),
        "output_blocks.0.0.emb_layers.1": (16, 64),
    }
    tensors = kohya(blocks) | kohya(text_layers(pipeline.text_encoder), "lora_te1_")
    tensors |= kohya(text_layers(pipeline.text_encoder_2), "lora_te2_", rank=3)
    file = lora_files.save(tmp_path / "lora.safetensors", tensors)
    fuse(pipeline, file, ["unet", "text_encoder", "text_encoder_2"])
    built = merged(tmp_path)
    assert_same(built, pipeline)
    assert not source_findings(built)


def test_fluxs_text_encoder_is_merged_too_and_its_t5_is_refused(tmp_path):
    pipeline = pipelines.flux()
    pipeline.save_pretrained(tmp_path / "pipeline")
    tensors = kohya({"double_blocks.0.txt_attn.qkv": (48, 16)})
    tensors |= kohya(text_layers(pipeline.text_encoder), "lora_te1_")
    fuse(pipeline, lora_files.save(tmp_path / "lora.safetensors", tensors), ["transformer", "text_encoder"])
    built = merged(tmp_path)
    assert_same(built, pipeline)
    assert not source_findings(built)

    t5 = kohya(layers_of(pipeline.text_encoder_2, ".q"), "lora_te3_")
    lora_files.save(tmp_path / "lora.safetensors", tensors | t5)
    with pytest.raises(WeightsmithError, match="leave out 2 of its tensors: lora_te3_"):
        merged(tmp_path)


@pytest.mark.parametrize("saver", ["diffusers", "peft"])
def test_what_one_component_has_saved_is_merged_into_it(tmp_path, saver):
    pipeline = pipelines.stable_diffusion()
    pipeline.save_pretrained(tmp_path / "pipeline")
    config = peft.LoraConfig(r=2, lora_alpha=8, init_lora_weights=False, target_modules=list(ATTENTION))
    if saver == "peft":
        adapted = peft.get_peft_model(pipeline.unet, config)
        adapted.save_pretrained(tmp_path / "run")
        adapted.merge_and_unload()
    else:
        pipeline.unet.add_adapter(config)
        pipeline.unet.save_lora_adapter(tmp_path / "run")
        pipeline.unet.fuse_lora()
        pipeline.unet.unload_lora()
    built = merged(tmp_path, "run")
    assert_same(built, pipeline)
    assert not source_findings(built)


def test_a_wrong_merge_fails_the_build(tmp_path, monkeypatch):
    pipeline = pipelines.stable_diffusion()
    pipeline.save_pretrained(tmp_path / "pipeline")
    lora_files.save(tmp_path / "lora.safetensors", kohya(text_layers(pipeline.text_encoder), "lora_te_"))
    layer = DiffusionLora.layer
    monkeypatch.setattr(DiffusionLora, "layer", lambda *args: dataclasses.replace(layer(*args), scaling=1.0))
    message = merged(tmp_path).failures()["source-differs"]
    assert "the one that diffusers makes" in message and "other values in text_encoder." in message


def test_a_file_that_names_no_component_and_fits_two_is_refused(tmp_path):
    parts = pipelines.stable_diffusion().components
    controlnet = diffusers.ControlNetModel.from_unet(
        parts["unet"], conditioning_embedding_out_channels=(4, 4)
    )
    pipeline = diffusers.StableDiffusionControlNetPipeline(**parts, controlnet=controlnet)
    pipeline.save_pretrained(tmp_path / "pipeline")
    lora_files.save(tmp_path / "lora.safetensors", matrices(layers_of(controlnet, "to_q")))
    with pytest.raises(WeightsmithError, match=r"name no component, and fit (unet|controlnet) and "):
        merged(tmp_path)
