"""The keys of `source` that a checkpoint or an adapter calls for in its first recipe."""

import contextlib
import re
from pathlib import Path

from msgspec.structs import replace

from weightsmith.checkpoints.adapters import adapter_files, read_adapter_config
from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.search.passed_over import mask_place
from weightsmith.checkpoints.search.pitfalls import averaged_model_prefix
from weightsmith.errors import WeightsmithError
from weightsmith.schema.source import Mask, Source
from weightsmith.storage.paths import portable_path
from weightsmith.tensors.digests import tensor_digests
from weightsmith.transforms.lora.adapter import LoraAdapter
from weightsmith.transforms.source import LoadedSource, load_source


def fit_source(source: Source, checkpoint: Checkpoint, local: Path) -> tuple[Source, LoadedSource]:
    """`source` with what it takes to get the model's own state dict, and what that loads."""
    if "torch._utils._rebuild_qtensor" in checkpoint.classes:
        source = replace(source, fold=("scales",))
    loaded = load_source(source, lambda _: local)
    if prefix := averaged_model_prefix(loaded.weights):
        source = replace(source, strip_prefix=prefix)
        loaded = load_source(source, lambda _: local)
    if key := mask_place(checkpoint, loaded.place, loaded.weights):
        # Tensors that only look like masks get a note instead. Streaming a mask checks its values.
        with contextlib.suppress(WeightsmithError):
            masked = replace(source, mask=Mask(key=key))
            with_mask = load_source(masked, lambda _: local)
            tensor_digests(with_mask.weights)
            return masked, with_mask
    return source, loaded


def base_of_adapter(folder: Path, shown: str, root: Path) -> tuple[str | None, str]:
    """The base model's path or URL if it can be told, and its name as the adapter gives it."""
    # Refuses an adapter that no build could merge.
    LoraAdapter(folder, shown)
    config = read_adapter_config(adapter_files(folder)[0])
    name, revision = str(config.get("base_model_name_or_path") or ""), config.get("revision")
    # A downloaded file must not be able to name a path on this machine.
    for start in (root, folder.parent) if name.isprintable() and name and "://" not in shown else ():
        with contextlib.suppress(OSError):
            if (start / name).exists():
                return portable_path(start / name, root), name
    repository = _with_owner(name) if re.fullmatch(r"\w[\w.-]*", name) else name
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        return f"hf://{repository}" + (f"@{revision}" if revision else ""), name
    return None, name


def _with_owner(name: str) -> str:
    """The Hub's oldest models, such as gpt2, still go by a name without their owner."""
    from huggingface_hub import model_info

    try:
        return model_info(name, timeout=10).id
    except Exception:
        # If the Hub doesn't answer, for any reason, the recipe leaves this for the user to fill in.
        return name
