"""The first recipe for a LoRA adapter, with the base model that it names."""

import contextlib
import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.adapters import read_adapter_config
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import fetch_matching, folder_of
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import BUILT_IN, format_class
from weightsmith.models.kinds.base import KindSource, Recognized
from weightsmith.models.kinds.side_files import SIDE_FILES
from weightsmith.models.kinds.transformers import files
from weightsmith.models.kinds.transformers.kind import TransformersKind
from weightsmith.scaffold.fitting import ModelFacts, facts_of, fit_to_library, fit_to_model
from weightsmith.scaffold.kinds import kind_recipe_text
from weightsmith.scaffold.recipe import opening_lines, plain_recipe_text, quoted
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Adapter, Source, is_url
from weightsmith.storage.paths import files_under, portable_path
from weightsmith.transforms.lora.adapter import LoraAdapter
from weightsmith.transforms.source import load_source


def adapter_recipe(name: str, path: str, local: Path, root: Path) -> str:
    """The text of a recipe that merges an adapter into the base model that it names."""
    # Opening the adapter refuses one that no build could merge.
    adapter = LoraAdapter(local, Adapter(path))
    base = _base_of(adapter, root)
    if not (base and (is_url(base) or (root / base / files.CONFIG).is_file())):
        return _plain_recipe(name, path, base, adapter.config.base_model_name_or_path)

    options: dict[str, Any] = {}
    folders = [base, folder_of(path, local)]
    # A Trainer that wasn't given the tokenizer leaves it out, and scripts save it one level up.
    if (
        not is_url(path)
        and _is_inside_its_run(local)
        and not _has_tokenizer(local)
        and _has_tokenizer(local.parent)
    ):
        options["files"] = [local.parent]
        folders.append(os.fspath(local.parent))
    recognized = Recognized(options)
    if adapter.config.task_type == "CAUSAL_LM" or adapter.outline.class_name.endswith("ForCausalLM"):
        artifacts = recognized.artifacts | _suggested_artifacts(base, list(filter(None, folders)), root)
        recognized = dataclasses.replace(recognized, artifacts=artifacts)
    recognized = fit_to_model(recognized, _facts_of_base(base, root), root)
    spec = ModelSpec(Source(base), {"name": "transformers"})
    # The base may be private, or the network down. A build will say so.
    with contextlib.suppress(WeightsmithError):
        of_base = _files_in(base, TransformersKind(spec).file_patterns(), root)
        recognized = fit_to_library(recognized, spec, of_base, root, [adapter.outline])
    return kind_recipe_text(name, "transformers", {"path": base, "lora": path}, recognized, root)


def _is_inside_its_run(folder: Path) -> bool:
    """Whether it is a checkpoint of Trainer, or a named adapter, above which peft leaves its model card."""
    card = folder.parent / "README.md"
    return folder.name.startswith("checkpoint-") or (
        card.is_file() and b"library_name: peft" in card.read_bytes()
    )


def _has_tokenizer(folder: Path) -> bool:
    return files.has_any(os.listdir(folder), files.TOKENIZER_FILES)


def _suggested_artifacts(base: str, folders: list[str], root: Path) -> dict[str, dict[str, Any]]:
    """Further artifacts that suit the model, going by the files in these folders. No weights are fetched."""
    source = Source(base)
    kind = TransformersKind(ModelSpec(source, {"name": "transformers"}))
    try:
        of_base, *of_adapter = (_files_in(folder, kind.file_patterns(), root) for folder in folders)
    except WeightsmithError:
        # The base may be private, or the network down. A build will say so.
        return {}
    found = kind.with_adapter_files(of_base, {}, of_adapter)
    kind.source = KindSource(root, found, lambda: load_source(source, root.joinpath))
    suggestions = {name: format_class(name).suggested(kind) for name in BUILT_IN}
    return {name: {"format": name} | keys for name, keys in suggestions.items() if keys is not None}


def _facts_of_base(base: str, root: Path) -> ModelFacts:
    """The base model's type and size. For one on the Hub, no weights are fetched."""
    try:
        if not is_url(base):
            return facts_of(load_source(Source(base), root.joinpath).weights)
        config_file = _files_in(base, (files.CONFIG,), root).get(files.CONFIG)
        config = files.read_config(config_file) if config_file else {}
    except WeightsmithError:
        # A build will say what is wrong with the base.
        return ModelFacts(None, None)
    return ModelFacts(config.get("dtype") or config.get("torch_dtype"), _parameters_on_hub(base))


def _parameters_on_hub(url: str) -> int | None:
    """The Hub counts the parameters of the models that it has as safetensors."""
    from huggingface_hub import HfApi

    repository, _, revision = url.removeprefix("hf://").partition("@")
    try:
        counts = HfApi().model_info(repository, revision=revision or None, timeout=10).safetensors
    except Exception:
        return None
    return counts.total if counts else None


def _files_in(folder: str, patterns: tuple[str, ...], root: Path) -> dict[str, Path]:
    if is_url(folder):
        local = fetch_matching(folder, patterns, Downloads(root, "download"), Activity())
        return {name: local / name for name in files_under(local)}
    named = (pattern for pattern in patterns if pattern != SIDE_FILES)
    return {file.name: file for pattern in named for file in (root / folder).glob(pattern) if file.is_file()}


def _plain_recipe(name: str, path: str, base: str | None, base_name: str) -> str:
    if base:
        base_value = quoted(base)
    else:
        base_value = "???   # the base model's path or URL"
        if base_name:
            base_value += f"; the adapter calls it {quoted(base_name)}"
    lines = opening_lines(name, ["safetensors"])
    lines += ["source:", f"  path: {base_value}", f"  lora: {quoted(path)}"]
    return plain_recipe_text(lines)


def _base_of(adapter: LoraAdapter, root: Path) -> str | None:
    """The base model's path or URL, if it can be told."""
    name = adapter.config.base_model_name_or_path
    # A downloaded file must not be able to name a path on this machine.
    if name and name.isprintable() and not is_url(adapter.spec.path):
        for start in (root, adapter.config_file.parent.parent):
            with contextlib.suppress(OSError):
                if (start / name).exists():
                    return portable_path(start / name, root)
    return _hub_url(name, read_adapter_config(adapter.config_file).get("revision"))


def _hub_url(name: str, revision: object) -> str | None:
    """The URL of a model on the Hugging Face Hub, if `name` can be the name of one."""
    repository = name
    if re.fullmatch(r"\w[\w.-]*", name):
        repository = _with_owner(name)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        return None
    if revision:
        return f"hf://{repository}@{revision}"
    return f"hf://{repository}"


def _with_owner(name: str) -> str:
    """Ask the Hub for a model's full name. Its oldest models, such as gpt2, go by one without their owner."""
    from huggingface_hub import model_info

    try:
        return model_info(name, timeout=10).id
    except Exception:
        # If the Hub doesn't answer, for any reason, the recipe leaves this for the user to fill in.
        return name
