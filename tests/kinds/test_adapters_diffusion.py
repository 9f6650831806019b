"""LoRA files merged into one of diffusers' models by itself. The oracle is a pipeline's `fuse_lora`."""

import dataclasses
import json

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.kinds import lora_files
from tests.kinds.lora_files import DOWN_UP, kohya, layers_of, matrices
from tests.staging import Staged
from weightsmith.checkpoints.adapters import adapter_files
from weightsmith.errors import WeightsmithError
from weightsmith.models.kinds.diffusers import internals
from weightsmith.transforms.lora.diffusion import DiffusionLora

pytestmark = pytest.mark.filterwarnings("ignore")
UNET = {
    "block_out_channels": [8, 8],
    "norm_num_groups": 4,
    "layers_per_block": 1,
    "attention_head_dim": 2,
    "cross_attention_dim": 6,
    "down_block_types": ["DownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "UpBlock2D"],
}
ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
FIRST = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
KOHYA_FIRST = "lora_unet_" + FIRST.replace(".", "_")


@pytest.fixture
def unet(tmp_path):
    torch.manual_seed(0)
    model = diffusers.UNet2DConditionModel(**UNET).eval()
    model.save_pretrained(tmp_path / "unet")
    return model


def merged(root, lora="lora.safetensors", artifact=None, **recipe):
    artifacts = {"out": artifact or {"format": "safetensors"}}
    return Staged(root, {"source": {"path": "unet", "lora": lora}, "artifacts": artifacts} | recipe)


def fused(unet, *scaled_files):
    pipeline = diffusers.StableDiffusionPipeline(
        None, None, None, unet, None, None, None, requires_safety_checker=False
    )
    for file, scale in scaled_files:
        pipeline.load_lora_weights(file.parent, weight_name=file.name)
        pipeline.fuse_lora(lora_scale=scale)
        pipeline.unload_lora_weights()
    return unet.state_dict()


def assert_same(built, wanted):
    torch.testing.assert_close(load_file(built.path), dict(wanted), atol=1e-6, rtol=1e-5)


def as_processors(unet):
    names = {
        name.replace(".to_", ".processor.to_").removesuffix(".0"): shape
        for name, shape in layers_of(unet, *ATTENTION).items()
    }
    return matrices(names, "unet.", ("_lora.down.weight", "_lora.up.weight"))


def as_locon(unet):
    linear = kohya(layers_of(unet, *ATTENTION, "net.0.proj", "net.2", "proj_in"), rank=4, alpha=1.0)
    return linear | kohya(layers_of(unet, "conv1", "downsamplers.0.conv"), rank=2, alpha=3.0)


def as_dora(unet):
    layers = layers_of(unet, "to_q", "conv1")
    magnitudes = {
        f"unet.{name}.lora_magnitude_vector": 1
        + torch.rand(1, shape[0], 1, 1).reshape(-1 if len(shape) == 2 else (1, -1, 1, 1))
        for name, shape in layers.items()
    }
    return matrices(layers, "unet.") | magnitudes


def with_bias(unet):
    layers = layers_of(unet, "to_out.0")
    biases = {f"unet.{name}.lora_B.bias": torch.rand(shape[0]) for name, shape in layers.items()}
    return matrices(layers, "unet.") | biases


def with_two_ranks(unet):
    return matrices(layers_of(unet, "to_q", "to_k"), "unet.") | matrices(
        layers_of(unet, "to_v"), "unet.", rank=3
    )


SPELLINGS = {
    "down and up": lambda unet: matrices(layers_of(unet, *ATTENTION), "unet.", DOWN_UP),
    "processors": as_processors,
    "kohya's LoCon": as_locon,
    "DoRA": as_dora,
    "bias": with_bias,
    "two ranks": with_two_ranks,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_merging_equals_fuse_lora(tmp_path, unet, spelling):
    file = lora_files.save(tmp_path / "lora.safetensors", SPELLINGS[spelling](unet))
    before = {name: each.clone() for name, each in unet.state_dict().items()}
    wanted = fused(unet, (file, 0.7))
    assert any(not torch.equal(before[name], wanted[name]) for name in before)
    assert_same(merged(tmp_path, [{"path": file.name, "scale": 0.7}]), wanted)


def test_several_files_merge_in_turn_each_with_its_header_and_scale(tmp_path, unet):
    settings = {"r": 2, "lora_alpha": 6, "use_rslora": True, "target_modules": ["to_q"]}
    tensors = matrices(layers_of(unet, "to_q"), "unet.")
    first = lora_files.save(tmp_path / "run/pytorch_lora_weights.safetensors", tensors, unet=settings)
    torch.save(as_dora(unet), second := tmp_path / "dora.bin")
    built = merged(tmp_path, [{"path": "run", "scale": -0.5}, "dora.bin"])
    assert_same(built, fused(unet, (first, -0.5), (second, 1.0)))


def test_a_half_base_is_rounded_once(tmp_path, unet):
    unet.half().save_pretrained(tmp_path / "unet")
    file = lora_files.save(tmp_path / "lora.safetensors", kohya(layers_of(unet, "to_q")))
    wanted = fused(unet.float(), (file, 1.0))
    assert_same(merged(tmp_path), {name: each.half() for name, each in wanted.items()})


@pytest.mark.parametrize("saver", ["diffusers", "peft"])
def test_what_the_model_itself_has_saved_is_merged(tmp_path, unet, saver):
    config = peft.LoraConfig(
        r=2, lora_alpha=8, init_lora_weights=False, target_modules=["to_out.0", "conv_in"]
    )
    if saver == "peft":
        adapted = peft.get_peft_model(unet, config)
        adapted.save_pretrained(tmp_path / "run")
        adapted.merge_and_unload()
    else:
        unet.add_adapter(config)
        unet.save_lora_adapter(tmp_path / "run")
        unet.fuse_lora()
        unet.unload_lora()
    assert_same(merged(tmp_path, "run"), unet.state_dict())


def test_kohyas_original_block_names_are_followed(tmp_path, unet):
    ours = {f"mid_block.resnets.1.{name}": (8, 8, 3, 3) for name in ("conv1", "conv2")} | {FIRST: (8, 8)}
    theirs = ["2.in_layers.2", "2.out_layers.3", "1.transformer_blocks.0.attn1.to_q"]
    lora_files.save(
        tmp_path / "lora.safetensors",
        kohya(dict(zip(theirs, ours.values(), strict=True)), "lora_unet_middle_block_"),
    )
    wanted = fused(unet, (lora_files.save(tmp_path / "renamed.safetensors", kohya(ours)), 1.0))
    assert_same(merged(tmp_path), wanted)


def test_kohyas_fused_projections_are_split_for_flux(tmp_path):
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 1}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(2, 2, 4), **sizes
    )
    model.save_pretrained(tmp_path / "unet")
    layers = {"double_blocks.0.img_attn.qkv": (24, 8), "single_blocks.0.linear2": (8, 40)}
    tensors = kohya(layers, rank=3, dtype=torch.bfloat16)
    pipeline = diffusers.FluxPipeline(None, None, None, None, None, None, model)
    pipeline.load_lora_weights(lora_files.save(tmp_path / "lora.safetensors", tensors))
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert_same(merged(tmp_path), model.state_dict())

    # diffusers converts this layer's name, and then doesn't load it.
    lora_files.save(tmp_path / "lora.safetensors", tensors | kohya({"img_in": (8, 4)}))
    with pytest.raises(WeightsmithError, match="leave out 2 of its tensors: lora_unet_img_in"):
        merged(tmp_path)


@pytest.mark.slow
def test_with_a_model_a_wrong_merge_fails_the_build(tmp_path, unet, monkeypatch):
    lora_files.save(tmp_path / "lora.safetensors", as_locon(unet))
    inputs = {
        "sample": {"shape": [1, 4, 4, 4]},
        "timestep": {"shape": [1]},
        "encoder_hidden_states": {"shape": [1, 3, 6]},
    }
    layer = DiffusionLora.layer
    # The convolutions are the layers of rank 2.
    monkeypatch.setattr(
        DiffusionLora,
        "layer",
        lambda *args: (
            layer(*args) if layer(*args).rank != 2 else dataclasses.replace(layer(*args), scaling=1.0)
        ),
    )
    built = merged(tmp_path, model={"_target_": "diffusers.UNet2DConditionModel"} | UNET, inputs=inputs)
    message = built.failures()["source-differs"]
    assert (
        "other values in down_blocks.0.resnets.0.conv1" in message and "its outputs have an error" in message
    )
    assert "attentions" not in message


TEXT_LAYER = {"text_model.encoder.layers.0.mlp.fc1": (8, 4)}
REFUSED = {
    "LoHa": ({f"{KOHYA_FIRST}.hada_w1_a": torch.ones(8, 2)}, "belongs to LoHa"),
    "LoKr": ({f"{KOHYA_FIRST}.lokr_w1": torch.ones(2, 2)}, "belongs to LoKr"),
    "kohya's DoRA": ({f"{KOHYA_FIRST}.dora_scale": torch.ones(8, 1)}, "magnitudes diffusers leaves out"),
    "a text encoder": (kohya(TEXT_LAYER, "lora_te_"), "leave out 2 of .*lora_te_text.*`kind: diffusers`"),
    "another block": (kohya({FIRST.replace("ons.0", "ons.5"): (8, 8)}), "leave out 2 of .*attentions_5"),
    "another width": (kohya({FIRST: (16, 16)}), "Is it for another model"),
    "a lost alpha": ({f"{KOHYA_FIRST}.alpha": torch.tensor(4.0)}, "by 2, its alpha .* scale it by 0.5"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_no_tensor_is_left_out_in_silence(tmp_path, unet, fault):
    changes, message = REFUSED[fault]
    lora_files.save(tmp_path / "lora.safetensors", kohya(layers_of(unet, "to_q", "to_v")) | changes)
    with pytest.raises(WeightsmithError, match=f"lora.safetensors can't be merged: .*{message}"):
        merged(tmp_path)


def test_layers_that_add_nothing_need_no_place(tmp_path, unet):
    tensors = kohya(layers_of(unet, "to_q"))
    wanted = fused(unet, (lora_files.save(tmp_path / "unet.safetensors", tensors), 1.0))
    untrained = {key: each * ("lora_up" not in key) for key, each in kohya(TEXT_LAYER, "lora_te_").items()}
    lora_files.save(tmp_path / "lora.safetensors", tensors | untrained)
    assert_same(merged(tmp_path), wanted)


def test_what_is_no_plain_lora_for_this_base_is_refused(tmp_path, unet):
    tensors = matrices(layers_of(unet, "to_q"), "unet.")
    file = tmp_path / "lora.safetensors"
    lora_files.save(file, tensors, unet={"r": 2, "init_lora_weights": "pissa"})
    with pytest.raises(WeightsmithError, match="changed the base weights"):
        merged(tmp_path)
    lora_files.save(
        file, {key: each for key, each in tensors.items() if key != f"unet.{FIRST}.lora_A.weight"}
    )
    with pytest.raises(WeightsmithError, match="lacks the lora_A of"):
        merged(tmp_path)
    with pytest.raises(WeightsmithError, match="has no LoRA tensors"):
        merged(tmp_path, "unet")
    (tmp_path / "unet/config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(WeightsmithError, match="not known to be one of diffusers'"):
        merged(tmp_path)


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["style.safetensors", "README.md", "optimizer.bin"], "style.safetensors"),
        (
            ["pytorch_lora_weights.safetensors", "pytorch_lora_weights_kohya.safetensors"],
            "pytorch_lora_weights.safetensors",
        ),
        (["a.safetensors", "b.safetensors"], "holds a.safetensors, b.safetensors. Name the file"),
        (["adapter_model.safetensors"], "is not a PEFT adapter"),
    ],
)
def test_a_folder_has_one_file_or_is_refused(tmp_path, names, chosen):
    for name in names:
        (tmp_path / name).touch()
    if chosen in names:
        assert adapter_files(tmp_path) == [tmp_path / chosen]
        return
    with pytest.raises(WeightsmithError, match=chosen):
        adapter_files(tmp_path)


def test_the_private_names_of_diffusers(unet):
    assert internals.StateWithHeader({}, {"a": "b"}).copy().metadata == {"a": "b"}
    assert internals.lora_components(diffusers.FluxPipeline) == ["transformer", "text_encoder"]
    names = list(unet.state_dict())
    unet.add_adapter(peft.LoraConfig(target_modules=["to_q"]))
    internals.remove_lora_layers(unet)
    assert list(unet.state_dict()) == names
