"""Tiny random language models, with tokenizers that are built as the published ones are."""

import json
from functools import cache

import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from tests.kinds import tiny
from weightsmith.formats.gguf.prompts import AWKWARD_TEXT, COMBINING_MARKS_TEXT
from weightsmith.models.kinds.transformers.sentences import SENTENCES

ROWS = 1024
TEMPLATE = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}"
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
    "unknown": r"\w+|\W",
}
BYTE_LEVEL = ("gpt-2", "smollm", "qwen2", "llama-bpe", "smaug-bpe", "tekken")
SENTENCEPIECE = ("metaspace", "prepend", "no-prefix")
_SPECIAL = ["<unk>", "<s>", "</s>"]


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


def tokenizer(style):
    if style in SENTENCEPIECE:
        backend = Tokenizer(
            models.BPE(*_trained(False), unk_token="<unk>", byte_fallback=True, fuse_unk=True)
        )
        if style == "prepend":
            backend.normalizer = normalizers.Sequence(
                [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            )
        else:
            scheme = "first" if style == "metaspace" else "never"
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        backend = Tokenizer(models.BPE(*_trained(True), ignore_merges=style in ("llama-bpe", "tekken")))
        steps = [pre_tokenizers.Digits(individual_digits=True)] if style == "smollm" else []
        steps += [pre_tokenizers.Split(Regex(PATTERNS[style]), "isolated")] if style in PATTERNS else []
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style not in PATTERNS)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
        if style == "qwen2":
            backend.normalizer = normalizers.NFC()
    if style in (*SENTENCEPIECE, "llama-bpe", "tekken"):
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(_SPECIAL)
    backend.add_tokens(["<think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def save(root, family="Llama", style="smollm", **changes):
    changes = SIZES | {"tie_word_embeddings": False, "pad_token_id": None} | changes
    if family == "Mistral":
        changes.setdefault("sliding_window", None)
    return tiny.save(root / "hf", f"{family}ForCausalLM", tokenizer(style), **changes)


def edit(root, name, without=(), **changes):
    file = root / "hf" / name
    kept = {key: value for key, value in json.loads(file.read_bytes()).items() if key not in without}
    file.write_text(json.dumps(kept | changes))


def staged(root, recipe=None, **keys):
    return tiny.staged(root, {"format": "gguf"} | keys, **(recipe or {}))
