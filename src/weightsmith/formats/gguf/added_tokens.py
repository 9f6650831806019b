"""How llama.cpp finds added tokens in a text.

tokenizer.json can have a token swallow the white space beside it, or match only as a whole word. GGUF has
no keys for that. llama.cpp applies Phi-3's rules to a file with that name, and none to others.
"""

from collections.abc import Mapping
from typing import Any

# A general.name for which llama.cpp drops the white space after every added token but those of _PHI3_PLAIN.
PHI3_NAME = "Phi-3-style model"
_PHI3_PLAIN = {"<unk>", "<s>", "<|endoftext|>"}
# With that name, llama.cpp can't load a vocabulary that lacks one of these.
_PHI3_NEEDED = {*_PHI3_PLAIN, "</s>"}


def follows_phi3(spec: Mapping[str, Any]) -> bool:
    """Whether Phi-3's rule is right for more of a tokenizer.json's added tokens than no rule is."""
    added = spec["added_tokens"]
    if not {token["content"] for token in added} >= _PHI3_NEEDED:
        return False
    strips = [token["rstrip"] for token in added if token["content"] not in _PHI3_PLAIN]
    return 2 * sum(strips) > len(strips)


def merged_spaces(spec: Mapping[str, Any]) -> set[str]:
    """The added tokens that are runs of spaces, and that the merges make too, as in Gemma's tokenizer.

    They are written as normal tokens. llama.cpp would print an added one with '▁' in place of each space.
    """
    vocabulary = spec["model"]["vocab"]
    texts = (token["content"] for token in spec["added_tokens"] if not token["special"])
    return {text for text in texts if set(text) == {"▁"} and text in vocabulary}


def as_llama_cpp_finds_them(spec: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A tokenizer.json's added tokens, with the settings that describe what llama.cpp does."""
    is_phi3 = follows_phi3(spec)
    left_out = merged_spaces(spec)
    plain = {"lstrip": False, "single_word": False, "normalized": False}
    return [
        token | plain | {"rstrip": is_phi3 and token["content"] not in _PHI3_PLAIN}
        for token in spec["added_tokens"]
        if token["content"] not in left_out
    ]


def ignored_settings(spec: Mapping[str, Any]) -> dict[str, list[str]]:
    """For each added token that llama.cpp finds in another way, the settings that it doesn't follow."""
    sources = {token["id"]: token for token in spec["added_tokens"]}
    # Only SentencePiece's normalizer changes what a token matches: it adds a space, or replaces one.
    normalizer = str(spec.get("normalizer"))
    ignored = {}
    for token in as_llama_cpp_finds_them(spec):
        source = sources[token["id"]]
        keys = [key for key in ("lstrip", "rstrip", "single_word") if source[key] != token[key]]
        is_changed = "Prepend" in normalizer or ("Replace" in normalizer and " " in token["content"])
        if source["normalized"] and is_changed:
            keys.append("normalized")
        if keys:
            ignored[token["content"]] = keys
    return ignored
