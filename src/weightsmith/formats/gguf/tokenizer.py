"""From a model's tokenizer files to the vocabulary, special tokens and chat templates of a GGUF file."""

import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import Keys, TokenType

from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.gguf.added_tokens import PHI3_NAME, follows_phi3, merged_spaces
from weightsmith.models.kinds.base import ModelKind
from weightsmith.models.kinds.transformers import files
from weightsmith.models.kinds.transformers.kind import TransformersKind

# The regular expressions with which known pre-tokenizers split text, as tokenizer.json spells them.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS, _SPACES])
QWEN2 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS, _SPACES])
TEKKEN = "|".join([*_CASED, r"\p{N}", _SIGNS_AND_SLASH, _SPACES])
O200K = "|".join([*(f"{word}{_CONTRACTION}?" for word in _CASED), r"\p{N}{1,3}", _SIGNS_AND_SLASH, _SPACES])
_DIGIT = r"\p{N}"

# llama.cpp's name for each pre-tokenizer. The key has the patterns that split a text in turn, and whether a
# word that is in the vocabulary skips the merges.
_PRE_TOKENIZERS: dict[tuple[tuple[str | None, ...], bool], str] = {
    ((GPT2,), False): "gpt-2",
    ((_DIGIT, GPT2), False): "smollm",
    ((LLAMA3,), True): "llama-bpe",
    ((LLAMA3,), False): "smaug-bpe",
    ((QWEN2,), False): "qwen2",
    ((TEKKEN,), True): "tekken",
    ((O200K,), False): "gpt-4o",
}

# The normalizers of a SentencePiece-style tokenizer.
_SPACE = "▁"
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
SPACE_BEFORE_EACH_PART = {"type": "Sequence", "normalizers": [_PREPEND, _REPLACE]}

_KEYS = Keys.Tokenizer
_ROLES = {"bos": _KEYS.BOS_ID, "eos": _KEYS.EOS_ID, "unk": _KEYS.UNK_ID, "pad": _KEYS.PAD_ID}
# llama.cpp stops at the end of the text, at the tokens under these keys, and at those that it knows by name.
_STOP_KEYS = (_KEYS.EOT_ID, _KEYS.EOM_ID)
_KNOWN_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<end_of_turn>")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# The score of a token that no merge makes.
_NEVER_MERGED = -1e9


@dataclass(frozen=True)
class SourceTokenizer:
    """A model's tokenizer, as its files describe it."""

    # tokenizer.json, with the added tokens that only tokenizer_config.json lists.
    spec: dict[str, Any]
    # tokenizer_config.json, over special_tokens_map.json.
    settings: dict[str, Any]
    # All of the kind's files, by name.
    files: Mapping[str, Path]
    # generation_config.json.
    generation: dict[str, Any]

    def special_token(self, role: str) -> Any:
        """The text of the token that the settings give for a role such as `bos`, or None."""
        token = self.settings.get(f"{role}_token")
        if isinstance(token, dict):
            return token.get("content")
        return token


def read_tokenizer(kind: ModelKind[Any], rows: int) -> SourceTokenizer:
    """The tokenizer of a model with `rows` embeddings. Raises WeightsmithError if there is none."""
    assert isinstance(kind, TransformersKind)
    paths = kind.source.files
    spec = _json(paths, "tokenizer.json")
    if not spec and files.has_any(paths, files.TOKENIZER_FILES):
        # The kind has its library convert the older files.
        with tempfile.TemporaryDirectory() as folder:
            kind.write_side_files(Path(folder))
            spec = _json({file.name: file for file in Path(folder).iterdir()}, "tokenizer.json")
    if not spec:
        raise WeightsmithError(
            "a GGUF file holds the tokenizer, and the checkpoint has none beside it. "
            "Name a folder or URL that has it: `kind: {name: transformers, files: FOLDER}`."
        )
    settings = _json(paths, "special_tokens_map.json")
    for key, value in _json(paths, "tokenizer_config.json").items():
        if value is not None:
            settings[key] = value

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added = {int(id_): flags | token for id_, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: flags | token for token in spec.get("added_tokens") or ()}
    source = SourceTokenizer(spec, settings, paths, kind.generation_config())
    spec["added_tokens"] = [
        token | {"id": id_}
        for id_, token in sorted(added.items())
        if id_ < rows or _is_needed(token | {"id": id_}, source)
    ]
    return source


def _is_needed(token: dict[str, Any], source: SourceTokenizer) -> bool:
    """Whether a text or a chat may get this added token.

    A model needs no embedding for any other, such as the image token of a Gemma 3 without vision.
    """
    before, after = _template_ids(source.spec)
    return (
        not token["special"]
        or token["id"] in (*before, *after)
        or token["content"] in map(source.special_token, ("bos", "eos", "unk"))
        or any(token["content"] in template for template in templates_by_name(source).values())
    )


def tokenizer_metadata(source: SourceTokenizer, config: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """The tokenizer under GGUF's keys.

    `rows` is the number of embeddings, which is often rounded up from the number of tokens.
    """
    model = source.spec["model"]
    _refuse_unless_bpe(model)
    ids = model["vocab"] | {token["content"]: token["id"] for token in source.spec["added_tokens"]}
    tokens, types = _vocabulary(source.spec, ids, rows)
    merges = [_merge_as_text(merge) for merge in model["merges"]]

    metadata: dict[str, Any] = {_KEYS.LIST: tokens, _KEYS.TOKEN_TYPE: types}
    is_sentencepiece = model.get("byte_fallback") and "<0x0A>" in ids
    if is_sentencepiece:
        metadata[_KEYS.MODEL] = "llama"
        metadata[_KEYS.PRE] = "default"
        metadata[_KEYS.ADD_PREFIX] = adds_space(source.spec)
        metadata[_KEYS.SCORES] = _scores(tokens, merges)
    else:
        metadata[_KEYS.MODEL] = "gpt2"
        metadata[_KEYS.PRE] = byte_level_name(source.spec)
        metadata[_KEYS.MERGES] = merges
    if follows_phi3(source.spec):
        metadata[Keys.General.NAME] = PHI3_NAME
    return metadata | _special_tokens(source, config, ids, rows) | _chat_templates(source)


def _json(paths: Mapping[str, Path], name: str) -> dict[str, Any]:
    """The content of a JSON file, or nothing if the model lacks it."""
    if name not in paths:
        return {}
    return files.read_config(paths[name], name)


# The pre-tokenizer.


def byte_level_name(spec: dict[str, Any]) -> str:
    """llama.cpp's name for the way in which a byte-level tokenizer.json splits text.

    llama.cpp has each way built in. Raises WeightsmithError for one that it may not have.
    """
    steps = _steps_of(spec.get("pre_tokenizer"))
    if not steps or _steps_of(spec.get("normalizer")) not in ([], [{"type": "NFC"}]):
        raise _unknown_pre_tokenizer(spec)
    *splits, last = steps
    if last["type"] != "ByteLevel" or last.get("add_prefix_space"):
        raise _unknown_pre_tokenizer(spec)
    patterns = [_pattern(step) for step in splits]
    if last.get("use_regex", True):
        patterns.append(GPT2)
    name = _PRE_TOKENIZERS.get((tuple(patterns), bool(spec["model"].get("ignore_merges"))))
    if name is None:
        raise _unknown_pre_tokenizer(spec)
    return name


def adds_space(spec: dict[str, Any]) -> bool:
    """Whether a SentencePiece-style tokenizer puts a space before the text."""
    normalizers = _steps_of(spec.get("normalizer"))
    steps = _steps_of(spec.get("pre_tokenizer"))
    # Gemma's splits at spaces, of which the normalizer has left none.
    splits_nothing = all(
        step["type"] == "Split" and step["pattern"] == {"String": " "} and not step["invert"]
        for step in steps
    )
    if splits_nothing and normalizers in ([_PREPEND, _REPLACE], [_REPLACE]):
        return _PREPEND in normalizers
    match normalizers, steps:
        case [], [{"type": "Metaspace", "replacement": "▁", "split": False} as step]:
            return bool(step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True))
    raise _unknown_pre_tokenizer(spec)


def _steps_of(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer, pre-tokenizer or post-processor as a flat list."""
    if not part:
        return []
    if part["type"] != "Sequence":
        return [part]
    children = part.get("normalizers") or part.get("pretokenizers") or part.get("processors") or []
    return [step for child in children for step in _steps_of(child)]


def _pattern(step: dict[str, Any]) -> str | None:
    """The regular expression at which a step splits text. None for a step that does anything else."""
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return _DIGIT
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True}:
            # This drops the text between two matches, and the known patterns leave none.
            return pattern
    return None


def _unknown_pre_tokenizer(spec: dict[str, Any]) -> WeightsmithError:
    settings = {key: spec.get(key) for key in ("normalizer", "pre_tokenizer")}
    settings["ignore_merges"] = bool(spec["model"].get("ignore_merges"))
    known = ", ".join(_PRE_TOKENIZERS.values())
    return WeightsmithError(
        "format gguf doesn't know this pre-tokenizer, and with a guess llama.cpp would split text in another "
        f"way than the model was trained on. It knows {known} and SentencePiece's. "
        f"tokenizer.json says: {json.dumps(settings, ensure_ascii=False)[:700]}"
    )


# The vocabulary.


def _refuse_unless_bpe(model: dict[str, Any]) -> None:
    # Older files don't state the type.
    default = "BPE" if "merges" in model else "unknown"
    algorithm = model.get("type") or default
    if algorithm != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise WeightsmithError(
            "format gguf writes byte-level and SentencePiece-style BPE, "
            f"and this {algorithm} tokenizer is neither"
        )


def _merge_as_text(merge: str | list[str]) -> str:
    if isinstance(merge, str):
        return merge
    return " ".join(merge)


def _vocabulary(spec: dict[str, Any], ids: dict[str, int], rows: int) -> tuple[list[str], list[int]]:
    """The text and the `TokenType` of each embedding's token."""
    largest_id = max(ids.values(), default=0)
    if largest_id >= rows:
        raise WeightsmithError(
            f"the tokenizer has ids up to {largest_id}, and the model only {rows} embeddings. "
            "Use the model's own tokenizer, or resize its embeddings."
        )
    tokens = [""] * rows
    types = [int(TokenType.NORMAL)] * rows
    for token, id_ in ids.items():
        tokens[id_] = token
    for id_, token in enumerate(tokens):
        if not token:
            tokens[id_] = f"[PAD{id_}]"
            types[id_] = TokenType.UNUSED
    spaces = merged_spaces(spec)
    for added in spec["added_tokens"]:
        if added["content"] not in spaces:
            types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if spec["model"].get("byte_fallback"):
        for token in filter(_BYTE_TOKEN.fullmatch, ids):
            types[ids[token]] = TokenType.BYTE
        unknown = spec["model"].get("unk_token")
        if unknown in ids:
            types[ids[unknown]] = TokenType.UNKNOWN
    return tokens, types


def _scores(tokens: list[str], merges: list[str]) -> list[float]:
    """llama.cpp joins the pair whose result scores highest, so an earlier merge must score higher."""
    scores: dict[str, float] = {}
    for rank, merge in enumerate(merges):
        scores.setdefault(merge.replace(" ", "", 1), float(-rank))
    return [scores.get(token, _NEVER_MERGED) for token in tokens]


# Special tokens and chat templates.


def _special_tokens(
    source: SourceTokenizer, config: Mapping[str, Any], ids: dict[str, int], rows: int
) -> dict[str, Any]:
    """The special tokens' ids, and whether each text gets one at its start and at its end."""
    metadata: dict[str, Any] = {}
    for role, key in _ROLES.items():
        token = source.special_token(role)
        configured = _configured_ids(config, role, rows)
        if token in ids:
            metadata[key] = ids[token]
        elif configured:
            metadata[key] = configured[0]

    stops = [*_configured_ids(source.generation, "eos", rows), *_configured_ids(config, "eos", rows)]
    before, after = _template_ids(source.spec)
    if after and _KEYS.EOS_ID in metadata:
        # The token that ends each text takes the end token's key.
        stops.append(metadata[_KEYS.EOS_ID])
        metadata[_KEYS.EOS_ID] = after[0]
    other_stops = [id_ for id_ in dict.fromkeys(reversed(stops)) if id_ != metadata.get(_KEYS.EOS_ID)]
    metadata |= _stop_tokens(other_stops, ids)

    for role, flag, added in (("bos", _KEYS.ADD_BOS, before), ("eos", _KEYS.ADD_EOS, after)):
        if len(added) > 1:
            raise WeightsmithError(
                "the tokenizer adds several tokens at one end of a text, and llama.cpp can't"
            )
        if added:
            metadata[_ROLES[role]] = added[0]
            metadata[flag] = True
        else:
            metadata[flag] = bool(source.settings.get(f"add_{role}_token")) and _ROLES[role] in metadata
    return metadata


def _stop_tokens(stops: list[int], ids: dict[str, int]) -> dict[str, int]:
    """The keys that make llama.cpp stop at these tokens too. Raises WeightsmithError if they are too many."""
    if len(stops) > len(_STOP_KEYS):
        known = {ids.get(token) for token in _KNOWN_STOPS}
        unknown = [id_ for id_ in stops if id_ not in known]
        if len(unknown) > len(_STOP_KEYS):
            names = {id_: token for token, id_ in ids.items()}
            shown = listing([f"{names.get(id_, 'id')} ({id_})" for id_ in sorted(unknown)])
            raise WeightsmithError(
                f"besides its end token, the model stops at {shown}. A GGUF file has room for two of them, "
                "and llama.cpp would write on past the others. Take those that the model doesn't use out of "
                "eos_token_id in generation_config.json and config.json."
            )
        stops = sorted(stops, key=known.__contains__)
    return dict(zip(_STOP_KEYS, stops, strict=False))


def _configured_ids(config: Mapping[str, Any], role: str, rows: int) -> list[int]:
    """The valid ids under a key such as `eos_token_id`, which holds one or a list."""
    ids = config.get(f"{role}_token_id")
    if not isinstance(ids, list):
        ids = [ids]
    return [id_ for id_ in ids if type(id_) is int and 0 <= id_ < rows]


def _template_ids(spec: dict[str, Any]) -> tuple[list[int], list[int]]:
    """The ids that the post-processor puts before a text, and those that it puts after it."""
    before: list[int] = []
    after: list[int] = []
    for step in _steps_of(spec.get("post_processor")):
        side = before
        for piece in step.get("single", ()):
            if "Sequence" in piece:
                side = after
            else:
                side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    return before, after


def _chat_templates(source: SourceTokenizer) -> dict[str, Any]:
    templates = templates_by_name(source)
    metadata: dict[str, Any] = {}
    if "default" in templates:
        metadata[_KEYS.CHAT_TEMPLATE] = templates.pop("default")
    for name in sorted(templates):
        metadata[_KEYS.CHAT_TEMPLATE_N.format(name=name)] = templates[name]
    if templates:
        metadata[_KEYS.CHAT_TEMPLATES] = sorted(templates)
    return metadata


def templates_by_name(source: SourceTokenizer) -> dict[str, str]:
    """As in transformers, templates in files of their own replace those in the settings."""
    templates = {}
    for file_name, path in source.files.items():
        is_additional = file_name.startswith("additional_chat_templates/") and file_name.endswith(".jinja")
        if is_additional or file_name == "chat_template.jinja":
            name = "default" if file_name == "chat_template.jinja" else Path(file_name).stem
            templates[name] = path.read_text(encoding="utf-8-sig")
    if templates:
        return templates

    configured = source.settings.get("chat_template")
    if not configured:
        configured = _json(source.files, "chat_template.json").get("chat_template")
    if not configured:
        return {}
    if isinstance(configured, str):
        return {"default": configured}
    return {entry["name"]: entry["template"] for entry in configured}
