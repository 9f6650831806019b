"""Tiny random transformers models, saved as the library saves them."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.staging import Staged

LETTERS = [chr(code) for code in range(33, 127)]
WORDS = 4 + 2 * len(LETTERS)
IDS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = IDS | SIZES | {"max_position_embeddings": 40}
BOTH_SIDES = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
} | {"d_model": 16, "decoder_start_token_id": 1}

CONFIGS = {
    "Bert": TEXT,
    "Llama": TEXT | {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "Mistral": TEXT | {"num_key_value_heads": 1, "sliding_window": 6},
    "GPT2": IDS | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 40},
    "T5": IDS
    | {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    "Bart": IDS | BOTH_SIDES | {"max_position_embeddings": 40},
    "Whisper": IDS | BOTH_SIDES | {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 40},
    "ViT": SIZES | {"image_size": 16, "patch_size": 8},
    "Yolos": SIZES | {"image_size": [32, 32], "patch_size": 16, "num_detection_tokens": 3},
    "Wav2Vec2": IDS
    | SIZES
    | {
        "conv_dim": [8, 8],
        "conv_stride": [40, 8],
        "conv_kernel": [40, 8],
        "num_conv_pos_embedding_groups": 2,
    },
}


def tokenizer():
    """It spells words out, and marks a text's start and end."""
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    backend = Tokenizer(
        models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]")
    )
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 1), ("[SEP]", 2)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]", model_input_names=names
    )


def save(folder, name, *companions, seed=0, **changes):
    """Save the class of this name, and a tokenizer or processor with it."""
    kind = getattr(transformers, name)
    config = kind.config_class(**CONFIGS.get(kind.config_class.__name__.removesuffix("Config"), {}) | changes)
    torch.manual_seed(seed)
    model = kind(config).eval()
    # The library's own start is so near zero that attention would hardly matter.
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    for each in (model, *companions):
        each.save_pretrained(folder)
    return model


def staged(root, artifact, options=None, name=None, **keys):
    """One artifact of the model in `root/hf`."""
    kind = {"name": "transformers"} | (options or {})
    return Staged(root, {"source": {"path": "hf"}, "kind": kind, "artifacts": {"out": artifact}} | keys, name)
