"""Compares the token ids that llama.cpp makes of a text with those of the source's tokenizer."""

from pathlib import Path
from typing import Any

from weightsmith.errors import CheckError, listing
from weightsmith.formats.base import Details
from weightsmith.formats.gguf.added_tokens import as_llama_cpp_finds_them
from weightsmith.formats.gguf.inference import llama_cpp_ids
from weightsmith.formats.gguf.prompts import SourceEncoder
from weightsmith.formats.gguf.tokenizer import SPACE_BEFORE_EACH_PART, SourceTokenizer, adds_space
from weightsmith.formats.materials import Materials

_REMEDY = "give llama.cpp token ids and not text."


def report_ignored_settings(materials: Materials, ignored: dict[str, list[str]]) -> None:
    """Name the added tokens that llama.cpp finds in another way, as `ignored_settings` gives them."""
    if ignored:
        settings = sorted({key for keys in ignored.values() for key in keys})
        materials.warn(
            "token-spaces",
            f"llama.cpp doesn't follow the {listing(settings)} setting of {listing(ignored)}, so the text "
            f"right beside such a token can get other ids. If your prompts have white space there, {_REMEDY}",
        )


def check_token_ids(
    materials: Materials, path: Path, source: SourceTokenizer, encoder: SourceEncoder, pre_tokenizer: str
) -> Details:
    """Raise CheckError if the file splits an awkward text wrongly, and report a chat that gets other ids."""
    spaces = _leading_spaces(source, pre_tokenizer)
    # The differences that no file can avoid are reported apart, so that any other fails here.
    best_possible = SourceEncoder(source, added_tokens=as_llama_cpp_finds_them(source.spec), **spaces)
    text = best_possible.awkward_text(pre_tokenizer)
    ids = llama_cpp_ids(path, text)
    expected = best_possible.ids(text, parse_special=True)
    if ids != expected:
        difference = _describe_difference(encoder, ids, expected)
        raise CheckError(f"llama.cpp splits text differently from the source's tokenizer: {difference}")
    _check_chat(materials, path, source, encoder, spaces)
    return {"equal": len(ids)}


def check_sample_ids(materials: Materials, encoder: SourceEncoder, text: str, ids: list[int]) -> None:
    """Report a sample of which llama.cpp has made other `ids` than the source's tokenizer does."""
    expected = encoder.ids(text)
    if ids != expected:
        difference = _describe_difference(encoder, ids, expected)
        materials.warn(
            "other-tokens",
            f"llama.cpp splits a sample differently from the source's tokenizer: {difference} "
            f"If your texts are like it, {_REMEDY}",
        )


def _check_chat(
    materials: Materials, path: Path, source: SourceTokenizer, encoder: SourceEncoder, spaces: dict[str, Any]
) -> None:
    chat = encoder.chat_text()
    if not chat:
        return
    ids = llama_cpp_ids(path, chat)
    expected = encoder.ids(chat, parse_special=True)
    if ids == expected:
        return
    difference = _describe_difference(encoder, ids, expected)
    if spaces and ids == SourceEncoder(source, **spaces).ids(chat, parse_special=True):
        materials.warn(
            "token-spaces",
            "llama.cpp puts a space after each special token of a chat, and the source's tokenizer doesn't: "
            f"{difference} For the same ids, {_REMEDY}",
        )
    else:
        materials.warn(
            "other-tokens",
            f"llama.cpp splits a chat in the model's template differently from the source's tokenizer: "
            f"{difference} Take the white space beside that token out of the template, or {_REMEDY}",
        )


def _leading_spaces(source: SourceTokenizer, pre_tokenizer: str) -> dict[str, Any]:
    """Changes to tokenizer.json with which it adds SentencePiece's leading space where llama.cpp does."""
    if pre_tokenizer == "default" and source.spec["model"].get("byte_fallback") and adds_space(source.spec):
        return {"normalizer": SPACE_BEFORE_EACH_PART, "pre_tokenizer": None}
    return {}


def _describe_difference(encoder: SourceEncoder, actual: list[int], expected: list[int]) -> str:
    """The first few tokens from where two lists of ids part."""
    start = 0
    while start < min(len(actual), len(expected)) and actual[start] == expected[start]:
        start += 1
    in_file = encoder.tokens(actual[start : start + 4])
    in_source = encoder.tokens(expected[start : start + 4])
    return f"from token {start} on it has {in_file}, and the source {in_source}."
