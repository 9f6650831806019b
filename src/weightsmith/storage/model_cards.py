"""A model card as the Hugging Face Hub reads it: Markdown after a block of YAML, the front matter."""

import codecs
import re
from typing import Any, NamedTuple

CARD = "README.md"
LICENSE_KEYS = ("license", "license_name", "license_link", "license_details")
# The keys that start with this hold the terms which a user must accept before a download.
GATING_PREFIX = "extra_gated_"
LIST_KEYS = ("language", "tags", "datasets")

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|\Z)", re.DOTALL)
# Each alias can double the size of what is read.
_MOST_ALIASES = 16
_DATASET_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# These tags say how a repository stores or serves its weights, which a conversion changes.
_STORAGE_TAGS = re.compile(
    r"pytorch|tf|tensorflow|jax|keras|rust|safetensors|onnx|openvino|coreml|tflite|litert|executorch|ncnn|gguf"
    r"|ggml|llama[-.]cpp|mlx|tensorboard|transformers(\.js)?|peft|q?lora|adapters?|quantized|quantization"
    r"|\d+-?bit|(b?f|fp|int|nf)\d+|awq|gptq|exl\d|bitsandbytes|compressed-tensors|vllm"
    r"|text-(generation|embeddings)-inference|.*_compatible|model-index|(base_model|template|license):.*",
    re.IGNORECASE,
)


class Card(NamedTuple):
    """A card's two parts, with line feeds. The front matter is empty if it has none."""

    front_matter: str
    body: str


def split_card(content: bytes, errors: str = "replace") -> Card:
    """Split a file in UTF-8, or in UTF-16 with a byte order mark. `errors` is as for `bytes.decode`."""
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = re.sub(r"\r\n?", "\n", content.decode(encoding, errors))
    if match := _FRONT_MATTER.match(text):
        return Card(match[1] or "", text[match.end() :])
    return Card("", text)


def parse_front_matter(text: str) -> dict[str, Any]:
    """The keys, with every scalar as text, so that `language: no` is Norwegian. Raises ValueError."""
    import yaml

    try:
        events = yaml.parse(text, yaml.BaseLoader)
        if sum(isinstance(event, yaml.AliasEvent) for event in events) > _MOST_ALIASES:
            raise ValueError(f"it has more than {_MOST_ALIASES} aliases")
        data = yaml.load(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        # The front matter starts on the file's second line.
        where = f"line {error.problem_mark.line + 2}: " if error.problem_mark else ""
        raise ValueError(f"{where}{error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).split())) from None
    if data is None:
        return {}
    if not isinstance(data, dict):
        raise ValueError("it must be a mapping of keys to values")
    return data


def dump_front_matter(metadata: dict[str, Any]) -> str:
    """The YAML for these keys, in their order. It is empty if there are none."""
    import yaml

    # One key at a time, so that no value is written as an alias of another.
    return "".join(
        yaml.safe_dump({key: value}, sort_keys=False, allow_unicode=True, width=2**30)
        for key, value in metadata.items()
    )


def join_card(card: Card) -> str:
    """The text of a card's file."""
    if not card.front_matter:
        return card.body
    return f"---\n{card.front_matter}---\n{card.body}"


def lasting_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """The part of a card's metadata that also holds for the same model in another format or precision.

    Measured results, widgets and the library are among what is left out.
    """
    kept: dict[str, Any] = {}
    for key, value in metadata.items():
        if not value or value in ("null", "~"):
            continue
        if key.startswith(GATING_PREFIX):
            kept[key] = {"true": True, "false": False}.get(str(value).lower(), value)
        elif key in LIST_KEYS:
            kept[key] = [item for item in texts_in(value) if _is_lasting(key, item)]
        elif key in (*LICENSE_KEYS, "pipeline_tag") and (texts := texts_in(value)):
            # The Hub refuses Apache-2.0, which is how SPDX spells its apache-2.0.
            if key == "license":
                texts = ["-".join(text.lower().split()) for text in texts]
            kept[key] = texts[0] if len(texts) == 1 else texts
    return {key: value for key, value in kept.items() if value != []}


def _is_lasting(key: str, item: str) -> bool:
    if key == "tags":
        return not _STORAGE_TAGS.fullmatch(item)
    # A training script may name a data set by its path.
    return key != "datasets" or _DATASET_ID.fullmatch(item) is not None


def texts_in(value: Any) -> list[str]:
    """The texts of a key that takes one or a list of them."""
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item]


def converted_card(content: bytes, is_fine_tuned: bool) -> bytes:
    """A source's card, for the folder of a model that is made from it. One that is all true stays as it is.

    `is_fine_tuned` says that adapters were merged, which may bring another task and another licence.
    """
    card = split_card(content)
    try:
        metadata = parse_front_matter(card.front_matter)
    except ValueError:
        return content
    kept = lasting_metadata(metadata)
    note = "These files were converted from the model that is described below."
    if is_fine_tuned:
        note = "These files hold a fine-tune of the model that is described below."
        if licenses := texts_in(kept.get("license_name") or kept.get("license")):
            note += f" That model's license is {', '.join(licenses)}."
        note += " The fine-tune may have further terms, so read every license file in this folder."
        kept = {key: value for key, value in kept.items() if key.startswith(GATING_PREFIX)}
    elif all(key in kept and texts_in(kept[key]) == texts_in(value) for key, value in metadata.items()):
        return content
    body = (
        f"\n> {note} The results and instructions below may not hold for these files.\n\n{card.body.lstrip()}"
    )
    return join_card(Card(dump_front_matter(kept), body)).encode()
