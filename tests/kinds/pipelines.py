"""Tiny random diffusers pipelines, made and saved by the library."""

import json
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
        num_attention_heads=2, max_position_embeddings=24, bos_token_id=512, eos_token_id=513, pad_token_id=513,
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
            beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False, steps_offset=1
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
    t5 = transformers.T5Config(vocab_size=len(words), d_model=WIDTH, d_kv=4, d_ff=24, num_layers=1, num_heads=2)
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
