"""Tiny random diffusers pipelines, made and saved by the library."""

import json
import re
import tempfile
from pathlib import Path

import diffusers
import torch
import transformers
from tokenizers import pre_tokenizers

from tests.kinds.tiny import tokenizer

WIDTH = 16


def clip_tokenizer():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=24)


def clip(model_class=transformers.CLIPTextModel, width=WIDTH):
    config = transformers.CLIPTextConfig(
        vocab_size=514, hidden_size=width, intermediate_size=24, projection_dim=width, num_hidden_layers=2,
        num_attention_heads=2, max_position_embeddings=24,
        bos_token_id=512, eos_token_id=513, pad_token_id=513,
    )  # fmt: skip
    return model_class(config)


def vae(**changes):
    settings = {
        "block_out_channels": (8, 8),
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
        "norm_num_groups": 4,
    }
    return diffusers.AutoencoderKL(**settings | changes)


def unet(**changes):
    settings = {
        "block_out_channels": (16, 16),
        "layers_per_block": 1,
        "sample_size": 8,
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "cross_attention_dim": WIDTH,
        "attention_head_dim": 2,
        "norm_num_groups": 4,
    }
    return diffusers.UNet2DConditionModel(**settings | changes)


def stable_diffusion(seed=0, pipeline_class=diffusers.StableDiffusionPipeline, **unet_changes):
    torch.manual_seed(seed)
    return pipeline_class(
        vae=vae(),
        text_encoder=clip(),
        tokenizer=clip_tokenizer(),
        unet=unet(**unet_changes),
        scheduler=diffusers.DDIMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            clip_sample=False,
            steps_offset=1,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def sdxl(seed=0):
    torch.manual_seed(seed)
    second_width = 8
    return diffusers.StableDiffusionXLPipeline(
        vae=vae(),
        text_encoder=clip(),
        text_encoder_2=clip(transformers.CLIPTextModelWithProjection, second_width),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        unet=unet(
            cross_attention_dim=WIDTH + second_width,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=6 * 4 + second_width,
        ),
        scheduler=diffusers.EulerAncestralDiscreteScheduler(
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"
        ),
    )


def flux(seed=0):
    torch.manual_seed(seed)
    words = tokenizer()
    t5 = transformers.T5Config(
        vocab_size=len(words), d_model=WIDTH, d_kv=4, d_ff=24, num_layers=1, num_heads=2
    )
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=2,
        joint_attention_dim=WIDTH, pooled_projection_dim=WIDTH, axes_dims_rope=(2, 2, 4),
    )  # fmt: skip
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae(shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False),
        text_encoder=clip(),
        tokenizer=clip_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=words,
        transformer=transformer,
    )


def unconditional(seed=0):
    torch.manual_seed(seed)
    model = diffusers.UNet2DModel(
        block_out_channels=(8, 8), layers_per_block=1, sample_size=8, norm_num_groups=4,
        down_block_types=("DownBlock2D",) * 2, up_block_types=("UpBlock2D",) * 2,
    )  # fmt: skip
    return diffusers.DDPMPipeline(model, diffusers.DDPMScheduler())


def original_layout(pipeline):
    """A Stable Diffusion or SDXL pipeline's tensors, as the single files of their authors' code hold them."""
    state = {
        f"model.diffusion_model.{_in_unet(name)}": each for name, each in pipeline.unet.state_dict().items()
    }
    for name, tensor in pipeline.vae.state_dict().items():
        is_projection = "attentions" in name and tensor.dim() == 2
        state[f"first_stage_model.{_in_vae(name)}"] = tensor[..., None, None] if is_projection else tensor
    second = getattr(pipeline, "text_encoder_2", None)
    prefix = "conditioner.embedders.0" if second else "cond_stage_model"
    for name, tensor in pipeline.text_encoder.state_dict().items():
        state[f"{prefix}.transformer.text_model.{name.removeprefix('text_model.')}"] = tensor
    if second:
        state |= {f"conditioner.embedders.1.model.{name}": each for name, each in _open_clip(second).items()}
    return {name: tensor.contiguous() for name, tensor in state.items()}


def _renamed(name, rules):
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def _in_unet(name):
    """For the blocks of `unet`, which have one layer each."""
    if "resnets" in name:
        name = _renamed(name, {
            "norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3",
            "time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection",
        })  # fmt: skip
    return _renamed(name, {
        r"time_embedding\.linear_(\d)": lambda m: f"time_embed.{2 * int(m[1]) - 2}",
        r"add_embedding\.linear_(\d)": lambda m: f"label_emb.0.{2 * int(m[1]) - 2}",
        "^conv_in": "input_blocks.0.0", "^conv_norm_out": "out.0", "^conv_out": "out.2",
        r"down_blocks\.(\d)\.(resnets|attentions)\.0":
            lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{int(m[2] != 'resnets')}",
        r"down_blocks\.0\.downsamplers\.0\.conv": "input_blocks.2.0.op",
        r"up_blocks\.(\d)\.(resnets|attentions)\.(\d)":
            lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{int(m[2] != 'resnets')}",
        r"up_blocks\.0\.upsamplers\.0": "output_blocks.1.2",
        r"mid_block\.resnets\.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
        r"mid_block\.attentions\.0": "middle_block.1",
    })  # fmt: skip


def _in_vae(name):
    return _renamed(name, {
        "conv_norm_out": "norm_out", r"down_blocks\.(\d)\.resnets": r"down.\1.block",
        r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
        r"up_blocks\.(\d)\.resnets": lambda m: f"up.{1 - int(m[1])}.block",
        r"up_blocks\.0\.upsamplers\.0": "up.1.upsample",
        r"mid_block\.resnets\.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
        r"mid_block\.attentions\.0": "mid.attn_1", "group_norm": "norm",
        r"to_out\.0": "proj_out", r"to_(\w)\.": r"\1.",
    })  # fmt: skip


def _open_clip(encoder):
    """OpenCLIP has one matrix for queries, keys and values, and its projection is transposed."""
    own, state = encoder.state_dict(), {}
    rules = {
        r"text_model\.embeddings\.position_embedding\.weight": "positional_embedding",
        r"text_model\.embeddings\.": "", r"text_model\.final_layer_norm": "ln_final",
        r"text_model\.encoder\.layers": "transformer.resblocks", r"layer_norm(\d)": r"ln_\1", "fc1": "c_fc",
        "fc2": "c_proj", "self_attn": "attn", r"q_proj\.": "in_proj_",
    }  # fmt: skip
    for name, tensor in own.items():
        if "q_proj" in name:
            state[_renamed(name, rules)] = torch.cat(
                [own[name.replace("q_proj", f"{each}_proj")] for each in "qkv"]
            )
        elif name == "text_projection.weight":
            state["text_projection"] = tensor.T
        elif "k_proj" not in name and "v_proj" not in name:
            state[_renamed(name, rules)] = tensor
    return state
