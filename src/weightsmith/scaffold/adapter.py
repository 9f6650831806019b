"""The first recipe for a LoRA adapter, with the base model that it names."""

import contextlib
import re
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.adapters import adapter_files, read_adapter_config
from weightsmith.checkpoints.find import find_weights
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.models.kinds.base import Recognized
from weightsmith.models.kinds.transformers.tasks import ADAPTER_TASKS, TASKS
from weightsmith.scaffold.kinds import kind_recipe_text
from weightsmith.scaffold.recipe import opening_lines, plain_recipe_text, quoted
from weightsmith.schema.source import is_url
from weightsmith.storage.paths import portable_path
from weightsmith.storage.urls import public_url
from weightsmith.transforms.lora.adapter import LoraAdapter


def adapter_recipe(name: str, path: str, local: Path, root: Path) -> str:
    """The text of a recipe for an adapter that names its task, which means a model from transformers."""
    base, _ = base_of_adapter(local, public_url(path), root)
    config_file, weights_file = adapter_files(local)
    task = ADAPTER_TASKS.get(str(read_adapter_config(config_file).get("task_type")))
    if not (base and task and (is_url(base) or (root / base / "config.json").is_file())):
        return fit_adapter_recipe(name, path, local, root)
    options: dict[str, Any] = {}
    # For generation, let the model's class decide the task. Whisper's adapters say only SEQ_2_SEQ_LM.
    if not TASKS[task].generates:
        options["task"] = task
    _, tensors = find_weights(open_checkpoint(weights_file), "")
    heads = [tensor for key, tensor in tensors.items() if re.search(r"\b(classifier|score)\.", key)]
    if heads and task.endswith("classification"):
        options["config"] = {"num_labels": min(head.shape[0] for head in heads)}
    return kind_recipe_text(name, "transformers", {"path": base, "lora": path}, Recognized(options), root)


def fit_adapter_recipe(name: str, path: str, local: Path, root: Path) -> str:
    """The text of a recipe that merges an adapter into the base model that it names."""
    base, base_name = base_of_adapter(local, public_url(path), root)
    if base:
        base_value = quoted(base)
    else:
        base_value = "???   # the base model's path or URL"
        if base_name:
            base_value += f"; the adapter calls it {quoted(base_name)}"
    lines = opening_lines(name, ["safetensors"])
    lines += ["source:", f"  path: {base_value}", f"  lora: {quoted(path)}"]
    return plain_recipe_text(lines)


def base_of_adapter(folder: Path, shown: str, root: Path) -> tuple[str | None, str]:
    """The base model's path or URL if it can be told, and its name as the adapter gives it.

    `folder` is the adapter's local copy, and `shown` its path or URL as messages show it.
    """
    # Opening the adapter refuses one that no build could merge.
    LoraAdapter(folder, shown)
    config_file, _ = adapter_files(folder)
    config = read_adapter_config(config_file)
    name = str(config.get("base_model_name_or_path") or "")
    # A downloaded file must not be able to name a path on this machine.
    if name and name.isprintable() and not is_url(shown):
        for start in (root, folder.parent):
            with contextlib.suppress(OSError):
                if (start / name).exists():
                    return portable_path(start / name, root), name
    return _hub_url(name, config.get("revision")), name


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
