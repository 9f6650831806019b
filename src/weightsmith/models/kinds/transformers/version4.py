"""Side files that transformers 4.57 reads as version 5 does. Optimum needs that version.

Version 5 leaves out or respells settings for which version 4 has other defaults. They are added in spellings
that change nothing for version 5. transformers.js reads the older spellings too.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from weightsmith.models.kinds.transformers import files

_TOKENIZER = "tokenizer.json"
_CHAT_TEMPLATE = "chat_template.jinja"
_IMAGE_OR_SOUND, _PROCESSOR = files.PROCESSOR_FILES
# Both versions take this name for a tokenizer that is just what its tokenizer.json says.
_PLAIN_TOKENIZER = "PreTrainedTokenizerFast"
# Version 4 lacks these classes, although it has models that they are used with.
_NEW_TOKENIZERS = ("TokenizersBackend", "Qwen3_5Tokenizer", "Siglip2Tokenizer")
# Given `add_prefix_space`, version 4 rebuilds these from a sentencepiece file, which version 5 doesn't save.
_REBUILT_TOKENIZERS = ("LlamaTokenizer", "T5Tokenizer")
_USUAL_TOKENS = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_NO_TOKEN = 2**32 - 1
_NO_OTHER_BACKBONE = {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}


def adapt_folder(folder: Path, tokenizer: Callable[[], Any]) -> None:
    """Change the side files in a runtime's folder. `tokenizer` gives the model's, as version 5 reads it."""
    _change(folder, files.CONFIG, older_config)
    _change(folder, files.TOKENIZER_CONFIG, lambda saved: _older_tokenizer_config(saved, folder, tokenizer))
    if (folder / _PROCESSOR).is_file():
        _write_processor_parts(folder, files.read_config(folder / _PROCESSOR, _PROCESSOR))


def older_config(config: dict[str, Any]) -> dict[str, Any]:
    """config.json, or that of one part of the model, with the keys that version 4 looks for."""
    older = dict(config)
    for key, value in config.items():
        if isinstance(value, dict) and "model_type" in value:
            older[key] = older_config(value)
    rope = config.get("rope_parameters") or {}
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            older.setdefault(key, rope[key])
    # Version 4 would take its default backbone as well, and refuse to have two.
    if config.get("backbone_config") and "backbone" not in config:
        older = _NO_OTHER_BACKBONE | older
    return older


def _change(folder: Path, name: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Rewrite a JSON file, if it is there and the change makes a difference."""
    if not (folder / name).is_file():
        return
    saved = files.read_config(folder / name, name)
    changed = change(saved)
    if changed != saved:
        (folder / name).write_bytes(files.config_bytes(changed))


def _older_tokenizer_config(
    saved: dict[str, Any], folder: Path, tokenizer: Callable[[], Any]
) -> dict[str, Any]:
    settings = _with_older_special_tokens(saved)
    if (folder / _CHAT_TEMPLATE).is_file() and not (folder / "additional_chat_templates").exists():
        # transformers.js looks for it only here.
        settings["chat_template"] = (folder / _CHAT_TEMPLATE).read_text(encoding="utf-8")
    name = settings.get("tokenizer_class")
    is_rebuilt = name in _REBUILT_TOKENIZERS and settings.get("add_prefix_space") is not None
    # Only version 5 writes the backend.
    is_new = saved.get("backend") == "tokenizers" and (folder / _TOKENIZER).is_file()
    if name in _NEW_TOKENIZERS or (is_new and is_rebuilt):
        settings["tokenizer_class"] = _PLAIN_TOKENIZER
    if is_new:
        settings |= _implied_settings(tokenizer())
    return settings


def _with_older_special_tokens(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 4 has the named ones in `extra_special_tokens`, and the rest in `additional_special_tokens`."""
    settings = dict(saved)
    extra = saved.get("extra_special_tokens")
    if isinstance(extra, list):
        del settings["extra_special_tokens"]
        if extra:
            settings["additional_special_tokens"] = extra
    named = {
        key: token
        for key, token in (saved | (saved.get("model_specific_special_tokens") or {})).items()
        if key.endswith("_token") and key not in _USUAL_TOKENS and isinstance(token, str)
    }
    # A Python tokenizer's own arguments, such as word_delimiter_token, have such names too.
    if named and saved.get("backend") == "tokenizers":
        settings["extra_special_tokens"] = named | settings.get("extra_special_tokens", {})
    return settings


def _implied_settings(tokenizer: Any) -> dict[str, Any]:
    """What version 5 takes from the tokenizer's class and tokenizer.json, and version 4 from settings."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return {}
    before, after = _marks(backend)
    settings = {
        "model_input_names": list(tokenizer.model_input_names),
        "padding_side": tokenizer.padding_side,
        "add_bos_token": tokenizer.bos_token_id in before,
        "add_eos_token": tokenizer.eos_token_id in after,
    }
    if hasattr(backend.pre_tokenizer, "add_prefix_space"):
        settings["add_prefix_space"] = backend.pre_tokenizer.add_prefix_space
    return settings


def _marks(backend: Any) -> tuple[list[int], list[int]]:
    """The tokens that a tokenizer puts before a text, and after it."""
    from tokenizers import Encoding

    if backend.post_processor is None:
        return [], []
    # In place of a text, one token that no vocabulary has.
    text = Encoding()
    text.pad(1, pad_id=_NO_TOKEN)
    ids = backend.post_processor.process(text).ids
    place = ids.index(_NO_TOKEN)
    return ids[:place], ids[place + 1 :]


def _write_processor_parts(folder: Path, processor: dict[str, Any]) -> None:
    """Version 5 prefers the parts in processor_config.json. Other consumers look for a file for each."""
    nested = {key: part for key, part in processor.items() if isinstance(part, dict)}
    image = nested.get("image_processor")
    sound = nested.get("feature_extractor") or nested.get("audio_processor")
    if image and sound:
        # They have one file between them, in which version 4 finds the second under this key.
        image = image | {
            "feature_extractor": sound,
            "feature_extractor_type": sound.get("feature_extractor_type"),
        }
    parts = {_IMAGE_OR_SOUND: image or sound, files.VIDEO_PROCESSOR: nested.get("video_processor")}
    owner = {key: processor[key] for key in ("processor_class",) if key in processor}
    for name, part in parts.items():
        if part:
            (folder / name).write_bytes(files.config_bytes(part | owner))
