"""llama.cpp has each way of splitting text built in, under a name. This finds it for a tokenizer.json."""

import json
from typing import Any

from weightsmith.errors import WeightsmithError

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS, _SIGNS_AND_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS, _SPACES])
QWEN2 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS, _SPACES])
TEKKEN = "|".join([*_CASED, r"\p{N}", _SIGNS_AND_SLASH, _SPACES])
_DIGIT = r"\p{N}"

# By the patterns that split a text in turn, and by whether a word in the vocabulary skips the merges.
_NAMES: dict[tuple[tuple[str | None, ...], bool], str] = {
    ((GPT2,), False): "gpt-2",
    ((_DIGIT, GPT2), False): "smollm",
    ((LLAMA3,), True): "llama-bpe",
    ((LLAMA3,), False): "smaug-bpe",
    ((QWEN2,), False): "qwen2",
    ((TEKKEN,), True): "tekken",
}
_SPACE = "▁"
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND = {"type": "Prepend", "prepend": _SPACE}


def steps_of(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer, pre-tokenizer or post-processor as a flat list."""
    if not part or part["type"] != "Sequence":
        return [part] if part else []
    inner = part.get("normalizers") or part.get("pretokenizers") or part.get("processors") or []
    return [step for each in inner for step in steps_of(each)]


def byte_level_name(tokenizer: dict[str, Any]) -> str:
    steps = steps_of(tokenizer.get("pre_tokenizer"))
    if (
        steps
        and steps[-1]["type"] == "ByteLevel"
        and not steps[-1].get("add_prefix_space")
        and steps_of(tokenizer.get("normalizer")) in ([], [{"type": "NFC"}])
    ):
        patterns = (*map(_pattern, steps[:-1]), *([GPT2] if steps[-1].get("use_regex", True) else []))
        if name := _NAMES.get((patterns, bool(tokenizer["model"].get("ignore_merges")))):
            return name
    raise _unknown(tokenizer)


def adds_space(tokenizer: dict[str, Any]) -> bool:
    """Whether a SentencePiece-style tokenizer puts a space before the text."""
    normalizers, steps = (steps_of(tokenizer.get(key)) for key in ("normalizer", "pre_tokenizer"))
    if not steps and normalizers in ([_PREPEND, _REPLACE], [_REPLACE]):
        return _PREPEND in normalizers
    match normalizers, steps:
        case [], [{"type": "Metaspace", "replacement": "▁", "split": False} as step]:
            return bool(step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True))
    raise _unknown(tokenizer)


def _pattern(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return _DIGIT
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
    return None


def _unknown(tokenizer: dict[str, Any]) -> WeightsmithError:
    said = {key: tokenizer.get(key) for key in ("normalizer", "pre_tokenizer")}
    said["ignore_merges"] = bool(tokenizer["model"].get("ignore_merges"))
    return WeightsmithError(
        "format gguf doesn't know this pre-tokenizer, and with a guess llama.cpp would split text in another "
        f"way than the model was trained on. It knows {', '.join(_NAMES.values())} and SentencePiece's. "
        f"tokenizer.json says: {json.dumps(said, ensure_ascii=False)[:700]}"
    )
