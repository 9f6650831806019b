"""From a model's tokenizer files to the vocabulary, special tokens and chat templates of a GGUF file."""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import Keys, TokenType

from weightsmith.errors import WeightsmithError
from weightsmith.formats.gguf.pre_tokenizers import adds_space, byte_level_name, steps_of
from weightsmith.models.kinds.base import ModelKind
from weightsmith.models.kinds.transformers import files

_KEYS = Keys.Tokenizer
_ROLES = {"bos": _KEYS.BOS_ID, "eos": _KEYS.EOS_ID, "unk": _KEYS.UNK_ID, "pad": _KEYS.PAD_ID}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9


@dataclass(frozen=True)
class SourceTokenizer:
    # tokenizer.json, with the added tokens that only tokenizer_config.json lists.
    spec: dict[str, Any]
    # tokenizer_config.json, over special_tokens_map.json.
    settings: dict[str, Any]
    files: Mapping[str, Path]


def read_tokenizer(kind: ModelKind[Any]) -> SourceTokenizer:
    found = kind.source.files
    spec = _json(found, "tokenizer.json")
    if not spec and files.has_any(found, files.TOKENIZER_FILES):
        # The kind has its library convert the older files.
        with tempfile.TemporaryDirectory() as folder:
            kind.write_side_files(Path(folder))
            spec = _json({file.name: file for file in Path(folder).iterdir()}, "tokenizer.json")
    if not spec:
        raise WeightsmithError(
            "a GGUF file holds the tokenizer, and the checkpoint has none beside it. "
            "Name a folder or URL that has it: `kind: {name: transformers, files: FOLDER}`."
        )
    settings = _json(found, "special_tokens_map.json")
    settings |= {
        key: value for key, value in _json(found, "tokenizer_config.json").items() if value is not None
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added = {int(id_): flags | token for id_, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in spec.get("added_tokens") or ()}
    spec["added_tokens"] = [token | {"id": id_} for id_, token in sorted(added.items())]
    return SourceTokenizer(spec, settings, found)


def tokenizer_metadata(source: SourceTokenizer, config: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """`rows` is the number of embeddings, which is often rounded up from the number of tokens."""
    model = source.spec["model"]
    kind = model.get("type") or ("BPE" if "merges" in model else "unknown")
    if kind != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise WeightsmithError(
            f"format gguf writes byte-level and SentencePiece-style BPE, and this {kind} tokenizer is neither"
        )
    ids = model["vocab"] | {token["content"]: token["id"] for token in source.spec["added_tokens"]}
    tokens, types = _vocabulary(source.spec, ids, rows)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    keys: dict[str, Any] = {_KEYS.LIST: tokens, _KEYS.TOKEN_TYPE: types}
    if model.get("byte_fallback") and "<0x0A>" in ids:
        keys |= {_KEYS.MODEL: "llama", _KEYS.PRE: "default", _KEYS.ADD_PREFIX: adds_space(source.spec)}
        keys[_KEYS.SCORES] = _scores(tokens, merges)
    else:
        keys |= {_KEYS.MODEL: "gpt2", _KEYS.PRE: byte_level_name(source.spec), _KEYS.MERGES: merges}
    return keys | _special_tokens(source, config, ids, rows) | _chat_templates(source)


def _json(found: Mapping[str, Path], name: str) -> dict[str, Any]:
    return files.read_config(found[name], name) if name in found else {}


def _vocabulary(spec: dict[str, Any], ids: dict[str, int], rows: int) -> tuple[list[str], list[int]]:
    if (most := max(ids.values(), default=0)) >= rows:
        raise WeightsmithError(
            f"the tokenizer has ids up to {most}, and the model only {rows} embeddings. "
            "Use the model's own tokenizer, or resize its embeddings."
        )
    tokens, types = [""] * rows, [int(TokenType.NORMAL)] * rows
    for token, id_ in ids.items():
        tokens[id_] = token
    for id_, token in enumerate(tokens):
        if not token:
            tokens[id_], types[id_] = f"[PAD{id_}]", TokenType.UNUSED
    for added in spec["added_tokens"]:
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if spec["model"].get("byte_fallback"):
        for token in filter(_BYTE.fullmatch, ids):
            types[ids[token]] = TokenType.BYTE
        if (unknown := spec["model"].get("unk_token")) in ids:
            types[ids[unknown]] = TokenType.UNKNOWN
    return tokens, types


def _scores(tokens: list[str], merges: list[str]) -> list[float]:
    """llama.cpp joins the pair whose result scores highest, so an earlier merge must score higher."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault(merge.replace(" ", "", 1), rank)
    return [float(-ranks[token]) if token in ranks else _NEVER_MERGED for token in tokens]


def _special_tokens(
    source: SourceTokenizer, config: Mapping[str, Any], ids: dict[str, int], rows: int
) -> dict[str, Any]:
    def listed(settings: Mapping[str, Any], role: str) -> list[int]:
        given = settings.get(f"{role}_token_id")
        return [
            i for i in (given if isinstance(given, list) else [given]) if type(i) is int and 0 <= i < rows
        ]

    keys: dict[str, Any] = {}
    for role, key in _ROLES.items():
        token = source.settings.get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        if found := [ids[token]] if token in ids else listed(config, role):
            keys[key] = found[0]
    # Generation stops at each of these, and llama.cpp has places for two beside the end of the text.
    stops = [*listed(_json(source.files, "generation_config.json"), "eos"), *listed(config, "eos")]
    others = (id_ for id_ in dict.fromkeys(reversed(stops)) if id_ != keys.get(_KEYS.EOS_ID))
    keys |= zip((_KEYS.EOT_ID, _KEYS.EOM_ID), others, strict=False)
    around = _template_ids(source.spec)
    for role, flag, added in zip(("bos", "eos"), (_KEYS.ADD_BOS, _KEYS.ADD_EOS), around, strict=True):
        if len(added) > 1:
            raise WeightsmithError(
                "the tokenizer adds several tokens at one end of a text, and llama.cpp can't"
            )
        keys |= {_ROLES[role]: added[0]} if added else {}
        keys[flag] = bool(added or (source.settings.get(f"add_{role}_token") and _ROLES[role] in keys))
    return keys


def _template_ids(spec: dict[str, Any]) -> tuple[list[int], list[int]]:
    """What the post-processor puts before a text, and what after it."""
    before: list[int] = []
    after: list[int] = []
    for step in steps_of(spec.get("post_processor")):
        side = before
        for piece in step.get("single", ()):
            if "Sequence" in piece:
                side = after
            else:
                side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    return before, after


def _chat_templates(source: SourceTokenizer) -> dict[str, Any]:
    """As in transformers, templates in files of their own replace those in the settings."""
    templates = {
        "default" if name == "chat_template.jinja" else Path(name).stem: file.read_text(encoding="utf-8-sig")
        for name, file in source.files.items()
        if name.endswith(".jinja")
    }
    given = source.settings.get("chat_template") or _json(source.files, "chat_template.json").get(
        "chat_template"
    )
    if given and not templates:
        templates = (
            {"default": given} if isinstance(given, str) else {t["name"]: t["template"] for t in given}
        )
    keys: dict[str, Any] = {_KEYS.CHAT_TEMPLATE: templates.pop("default")} if "default" in templates else {}
    keys |= {_KEYS.CHAT_TEMPLATE_N.format(name=name): templates[name] for name in sorted(templates)}
    return keys | ({_KEYS.CHAT_TEMPLATES: sorted(templates)} if templates else {})
