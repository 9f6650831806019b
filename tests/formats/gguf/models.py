"""Tiny random language models, with tokenizers that are built as the published ones are."""

import json
from functools import cache

import safetensors.torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from tests.kinds import tiny
from weightsmith.formats.gguf.prompts import AWKWARD_TEXT, COMBINING_MARKS_TEXT
from weightsmith.models.kinds.transformers.sentences import SENTENCES

ROWS = 1024
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}</s>"
PHI3_TEMPLATE = "{% for message in messages %}<|user|>\n{{ message.content }}<|end|>\n{% endfor %}"
SIZES = {
    "vocab_size": ROWS,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# As the published tokenizer.json files spell them.
_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
PATTERNS = {
    "qwen2": _QWEN,
    "llama-bpe": _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
    "smaug-bpe": _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "gpt-4o": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    "unknown": r"\w+|\W",
}
BYTE_LEVEL = ("gpt-2", "smollm", "qwen2", "llama-bpe", "smaug-bpe", "tekken", "gpt-4o")
SENTENCEPIECE = ("metaspace", "prepend", "no-prefix", "gemma", "phi3")
_SPECIAL = ["<unk>", "<s>", "</s>"]
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8, "tie_word_embeddings": True}
# What each family needs besides SIZES. The windows are shorter than the prompts, and the caps are felt.
FAMILIES = {
    "Mistral": {"sliding_window": None},
    "Gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "Gemma3": _GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 3},
    "Mixtral": {"num_local_experts": 4},
    "Qwen3Moe": {
        "head_dim": 16,
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
}


@cache
def _trained(is_byte_level):
    """Its merges cross every boundary, so that any other way to split a text gives other ids."""
    backend = Tokenizer(models.BPE())
    if is_byte_level:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": _SPECIAL}
        texts = [AWKWARD_TEXT + COMBINING_MARKS_TEXT] * 3 + list(SENTENCES)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        options = {"special_tokens": _SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]}
        texts = SENTENCES
    trainer = trainers.BpeTrainer(vocab_size=ROWS - 10, max_token_length=5, show_progress=False, **options)
    backend.train_from_iterator(texts, trainer)
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def _with_merged_spaces():
    vocabulary, merges = _trained(False)
    spaces = {"▁▁": len(vocabulary), "▁▁▁": len(vocabulary) + 1}
    merges = [("▁", "▁"), ("▁▁", "▁"), ("▁", "▁▁"), *merges]
    return Tokenizer(models.BPE(vocabulary | spaces, merges, unk_token="<unk>", byte_fallback=True))


def tokenizer(style):
    if style in SENTENCEPIECE:
        backend = Tokenizer(
            models.BPE(*_trained(False), unk_token="<unk>", byte_fallback=True, fuse_unk=True)
        )
        if style == "gemma":
            backend = _with_merged_spaces()
            backend.normalizer = normalizers.Replace(" ", "▁")
            backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        elif style in ("prepend", "phi3"):
            backend.normalizer = normalizers.Sequence(
                [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            )
        else:
            scheme = "first" if style == "metaspace" else "never"
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        backend = Tokenizer(models.BPE(*_trained(True), ignore_merges=style in ("llama-bpe", "tekken")))
        steps = [pre_tokenizers.Digits(individual_digits=True)] if style == "smollm" else []
        if style == "gpt-4o":
            steps.append(pre_tokenizers.Split(Regex(PATTERNS[style]), "removed", invert=True))
        elif style in PATTERNS:
            steps.append(pre_tokenizers.Split(Regex(PATTERNS[style]), "isolated"))
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style not in PATTERNS)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
        if style == "qwen2":
            backend.normalizer = normalizers.NFC()
    if style in (*SENTENCEPIECE, "llama-bpe", "tekken"):
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(_SPECIAL)
    backend.add_tokens([AddedToken("<think>", normalized=False, rstrip=style == "phi3")])
    template = TEMPLATE
    if style == "gemma":
        backend.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "▁▁▁", "\n\n")])
    if style == "phi3":
        stripping = [AddedToken(text, rstrip=True, special=True) for text in ("</s>", "<|user|>", "<|end|>")]
        backend.add_special_tokens(["<|endoftext|>", *stripping])
        template = PHI3_TEMPLATE
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save(root, family="Llama", style="smollm", **changes):
    changes = (
        SIZES | {"tie_word_embeddings": False, "pad_token_id": None} | FAMILIES.get(family, {}) | changes
    )
    return tiny.save(root / "hf", f"{family}ForCausalLM", tokenizer(style), **changes)


def save_gemma3_with_vision(root):
    text = SIZES | FAMILIES["Gemma3"] | {"final_logit_softcapping": 2.0}
    vision = tiny.SIZES | {"image_size": 16, "patch_size": 8}
    config = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    return tiny.save(root / "hf", "Gemma3ForConditionalGeneration", tokenizer("gemma"), **config)


def save_state_dict(root, model):
    """Replace the weights with the module's own tensors, in which a layer's experts are fused."""
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(state, root / "hf/model.safetensors", {"format": "pt"})


def longrope(pairs):
    factors = {"short_factor": [1 + pair / 3 for pair in range(pairs)]}
    return factors | {"type": "longrope", "long_factor": [2.0 + 3 * pair for pair in range(pairs)]}


def edit(root, name, without=(), **changes):
    file = root / "hf" / name
    kept = {key: value for key, value in json.loads(file.read_bytes()).items() if key not in without}
    file.write_text(json.dumps(kept | changes))


def staged(root, recipe=None, **keys):
    return tiny.staged(root, {"format": "gguf"} | keys, **(recipe or {}))
