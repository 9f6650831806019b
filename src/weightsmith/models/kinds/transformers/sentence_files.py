"""The files that sentence-transformers adds to a model's folder. Nothing here imports the library."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from weightsmith.models.kinds.transformers.files import read_config

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
PACKAGE = "sentence_transformers."
_TRANSFORMER_SETTINGS = "sentence_*_config.json"
# How the transformer of a plain text embedder is called. Version 6 writes these defaults out.
_PLAIN_CALL: dict[str, Any] = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
# The key that switches on each mode of pooling before version 6. Their results are joined in this order.
_POOLING_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# Every version has these in sentence_transformers.models.
_COMMON_MODULES = (
    "Transformer", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout", "CNN", "LSTM", "WordWeights",
    "WeightedLayerPooling",
)  # fmt: skip


class SavedModule(NamedTuple):
    """One entry of modules.json."""

    # The dotted name of its class.
    type: str
    # Its folder. Empty for the model's own.
    path: str

    @property
    def class_name(self) -> str:
        return self.type.rpartition(".")[2]


@dataclass(frozen=True)
class SentenceFiles:
    """What the library's files in a folder say."""

    # All the files of the folder, by name.
    files: Mapping[str, Path]
    modules: tuple[SavedModule, ...]
    # Those of the whole model, such as its prompts, and those of its transformer.
    settings: dict[str, Any]
    transformer: dict[str, Any]

    @classmethod
    def read(cls, files: Mapping[str, Path]) -> SentenceFiles | None:
        """None unless the folder has a modules.json of this library."""
        if MODULES not in files:
            return None
        try:
            entries = json.loads(files[MODULES].read_bytes())
            modules = tuple(SavedModule(str(entry["type"]), str(entry["path"])) for entry in entries)
        except (ValueError, TypeError, KeyError):
            return None
        if not modules:
            return None
        return cls(
            files, modules, _settings(files, MODEL_SETTINGS), _settings(files, _transformer_file(files))
        )

    @property
    def is_embedder(self) -> bool:
        """Whether it gives a vector for each text, unlike a cross-encoder, a sparse encoder or ColBERT."""
        is_dense = self.settings.get("model_type", "SentenceTransformer") == "SentenceTransformer"
        return is_dense and self.modules[0].path in ("", ".") and len(self.modules) > 1

    @property
    def later_modules(self) -> str:
        """The classes of the modules after the first, for a message."""
        return ", ".join(module.class_name for module in self.modules[1:])

    @property
    def default_prompt(self) -> str:
        """What `encode` puts before each text, unless it is given another prompt."""
        return str((self.settings.get("prompts") or {}).get(self.settings.get("default_prompt_name")) or "")

    @property
    def max_length(self) -> int | None:
        """The most tokens that the library gives the model, if the tokenizer doesn't decide that."""
        for key in ("processor_kwargs", "tokenizer_args"):
            if length := (self.transformer.get(key) or {}).get("model_max_length"):
                return int(length)
        length = self.transformer.get("max_seq_length")
        return int(length) if length else None

    def config_of(self, module: SavedModule) -> dict[str, Any]:
        """A module's config.json. Empty if it has none."""
        return _settings(self.files, f"{module.path}/config.json")

    def obstacle(self) -> str | None:
        """Why one graph of tokens can't give the library's embedding. None if it can."""
        if not self.is_embedder:
            return f"it is a {self.settings.get('model_type', 'model')} without a pooled vector for each text"
        for module in self.modules:
            activation = str(self.config_of(module).get("activation_function", "torch."))
            if not module.type.startswith(PACKAGE):
                return f"its module {module.type} is code that doesn't come with sentence-transformers"
            if not activation.startswith("torch."):
                return f"its activation {activation} is code that doesn't come with torch"
        if self.modules[0].class_name != "Transformer" or not self._has_plain_call():
            return "its first module doesn't give the transformer's last_hidden_state for a text"
        for module in self.modules[1:]:
            if module.class_name in ("Router", "Asym"):
                return "it has a Router, so queries and documents take different modules"
            skips_prompt = self.config_of(module).get("include_prompt") is False
            if skips_prompt and any((self.settings.get("prompts") or {}).values()):
                return "its pooling leaves the prompt out, and a graph isn't told where that ends"
        return None

    def for_every_version(self) -> dict[str, Any]:
        """The JSON files that change, by name, so that version 5 reads what version 6 has saved.

        The ONNX backend needs Optimum, and so transformers 4 and version 5. Version 6 reads these too.
        """
        if not self.is_embedder:
            return {}
        entries = json.loads(self.files[MODULES].read_bytes())
        changed: dict[str, Any] = {MODULES: list(map(_with_common_name, entries))}
        if (name := _transformer_file(self.files)) and self._has_plain_call():
            changed[name] = _without_defaults(self.transformer, _PLAIN_CALL)
        for module in self.modules[1:]:
            if module.type.startswith(PACKAGE) and (config := self.config_of(module)):
                changed[f"{module.path}/config.json"] = _older_module_config(module.class_name, config)
        return changed

    def _has_plain_call(self) -> bool:
        call = _PLAIN_CALL | self.transformer
        if any(call.get(key) for key in ("config_args", "config_kwargs")):
            return False
        # Pictures or a chat template are the consumer's to prepare.
        call["modality_config"] = {"text": (call["modality_config"] or {}).get("text")}
        return all(call[key] == value for key, value in _PLAIN_CALL.items())


def _settings(files: Mapping[str, Path], name: str) -> dict[str, Any]:
    if name not in files:
        return {}
    return read_config(files[name], name)


def _transformer_file(files: Mapping[str, Path]) -> str:
    """The name of the transformer's settings. Early versions named them after the architecture."""
    if "sentence_bert_config.json" in files:
        return "sentence_bert_config.json"
    return next((name for name in sorted(files) if fnmatchcase(name, _TRANSFORMER_SETTINGS)), "")


def _with_common_name(entry: dict[str, Any]) -> dict[str, Any]:
    name = entry["type"].rpartition(".")[2]
    if entry["type"].startswith(PACKAGE) and name in _COMMON_MODULES:
        return entry | {"type": f"{PACKAGE}models.{name}"}
    return entry


def _without_defaults(config: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in defaults or value != defaults[key]}


def _older_module_config(class_name: str, config: dict[str, Any]) -> dict[str, Any]:
    """A module's settings as version 5 spells them. What that can't express stays as it is."""
    usual = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
    config = _without_defaults(config, usual)
    if class_name != "Pooling" or "pooling_mode" not in config:
        return config
    modes = config["pooling_mode"]
    if isinstance(modes, str):
        modes = [modes]
    if modes != [mode for mode in _POOLING_SWITCHES if mode in modes]:
        return config
    del config["pooling_mode"]
    if "embedding_dimension" in config:
        config["word_embedding_dimension"] = config.pop("embedding_dimension")
    return config | {key: mode in modes for mode, key in _POOLING_SWITCHES.items()}
