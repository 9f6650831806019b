"""Llamas with random bfloat16 weights, in the shapes of published ones. They are streamed to disk."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np

from weightsmith.checkpoints.writers.safetensors import write_safetensors
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import CHUNK, Array, StreamTensor, Tensor

_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "tie_word_embeddings",
)  # fmt: skip
# SmolLM2-135M, Llama 3.2 1B, and the layers of Mistral 7B.
SIZES = {
    "135M": (49152, 576, 1536, 30, 9, 3, True),
    "1.2B": (128256, 2048, 8192, 16, 32, 8, True),
    "7B": (49152, 4096, 14336, 32, 32, 8, False),
}
# Every size takes this model's tokenizer, so the 7B has its vocabulary.
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
_SHARD_BYTES = 5_000_000_000
_BFLOAT16 = DTYPES["bfloat16"]


def write_llama(folder: Path, size: str) -> int:
    """Write a folder that `from_pretrained` loads, and return the number of its parameters."""
    config = dict(zip(_KEYS, SIZES[size], strict=True))
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes(Path(huggingface_hub.hf_hub_download(_TOKENIZER, name)).read_bytes())
    others = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
    others |= {"max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "bos_token_id": 0, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config | others))

    tensors = {name: _random(shape, seed) for seed, (name, shape) in enumerate(_shapes(config).items())}
    ends = itertools.accumulate(tensor.nbytes for tensor in tensors.values())
    shard_of = {name: end // _SHARD_BYTES + 1 for name, end in zip(tensors, ends, strict=True)}
    count = max(shard_of.values())
    files = {name: f"model-{shard:05}-of-{count:05}.safetensors" for name, shard in shard_of.items()}
    if count == 1:
        files = dict.fromkeys(tensors, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
    for file in dict.fromkeys(files.values()):
        shard = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        write_safetensors(folder / file, shard, {"format": "pt"}, None)
    return sum(tensor.size for tensor in tensors.values())


def _shapes(config: dict[str, int]) -> dict[str, tuple[int, ...]]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (width,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    return shapes


def _random(shape: tuple[int, ...], seed: int) -> Tensor:
    """As transformers initialises them: ones for a norm, and else normal with a deviation of 0.02."""

    def pieces() -> Iterator[Array]:
        generator = np.random.default_rng(seed)
        size = int(np.prod(shape))
        for start in range(0, size, CHUNK):
            numbers = 0.02 * generator.standard_normal(min(CHUNK, size - start), np.float32)
            if len(shape) == 1:
                numbers[:] = 1
            yield numbers.astype(ml_dtypes.bfloat16).view(_BFLOAT16.storage)

    return StreamTensor(_BFLOAT16, shape, pieces)
