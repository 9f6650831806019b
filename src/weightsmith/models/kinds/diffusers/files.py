"""A pipeline's files besides its weights, as the source has them and as each artifact does."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.components import INDEX, listed_classes, read_index
from weightsmith.errors import CheckError, WeightsmithError, listing
from weightsmith.models.kinds.side_files import SIDE_FILES, is_copy
from weightsmith.models.kinds.transformers.files import (
    CONFIG,
    TOKENIZER_CONFIG,
    config_bytes,
    read_config,
    with_dtype,
)
from weightsmith.schema.model import ModelSpec
from weightsmith.storage.store import copy_file

# Where the configuration of a pipeline, and of each of diffusers' models, has its class.
CLASS_KEY = "_class_name"
PATTERNS = (INDEX, CONFIG, "scheduler_config.json", "*/*config.json", "tokenizer*/*", SIDE_FILES)
# What an artifact gets under each name: a copy of a file, or these settings as JSON.
Contents = dict[str, Path | dict[str, Any]]

_PREPROCESSING = (TOKENIZER_CONFIG, "preprocessor_config.json", "processor_config.json")
# Optimum runs these from graphs.
_EXPORTED_CLASSES = {
    "unet": ("UNet2DConditionModel", "UNet2DModel"),
    "vae": ("AutoencoderKL",),
    "text_encoder": ("CLIPTextModel", "CLIPTextModelWithProjection"),
    "text_encoder_2": ("CLIPTextModel", "CLIPTextModelWithProjection"),
}
# Optimum takes this only as a torch model, which its caller loads. The feature extractor serves it alone.
SAFETY_CHECKER = "safety_checker"
_FOR_SAFETY = (SAFETY_CHECKER, "feature_extractor")


class PipelineFiles:
    """The files of the components that model_index.json lists, and those that belong to none."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        if INDEX not in files:
            raise WeightsmithError(
                f"kind diffusers needs a {INDEX}, and the checkpoint has none beside it. Give the folder of "
                "the whole pipeline. For a single file, name a folder or URL with its pipeline's "
                "configuration: `kind: {name: diffusers, files: FOLDER}`. "
                "`weightsmith init FILE` proposes one."
            )
        self.index = read_index(files[INDEX])
        self.classes = listed_classes(self.index)
        # A repository may hold further models that its pipeline doesn't use.
        others = {
            name.partition("/")[0] for name in files if name.endswith(f"/{CONFIG}")
        } - self.classes.keys()
        self.files = {name: file for name, file in files.items() if name.partition("/")[0] not in others}
        self._removed: list[str] = []
        # The component whose weights lie at the top, in the layout of the library's first versions.
        self.at_the_top = self._move_into_subfolders()

    def require_all(self) -> None:
        """Refuse a pipeline that lists a component whose files are not there."""
        folders = {name.partition("/")[0] for name in self.files if "/" in name}
        if SAFETY_CHECKER in self.classes.keys() - folders:
            # Many remove this one, and tell the library to do without it.
            del self.classes[SAFETY_CHECKER]
            self._removed = [SAFETY_CHECKER]
        if lacking := [f"{name}/" for name in self.classes if name not in folders]:
            raise WeightsmithError(
                f"{INDEX} lists components whose configuration is missing: {listing(lacking)}. "
                "Copy or download those subfolders whole."
            )

    def models(self) -> list[str]:
        """The components that may have weights."""
        return [name for name in self.classes if f"{name}/{CONFIG}" in self.files]

    def config(self, component: str) -> dict[str, Any]:
        name = f"{component}/{CONFIG}"
        return read_config(self.files[name], name)

    def without_weights(self, present: Collection[str]) -> list[str]:
        """The models that are not among those `present`. A tokenizer may have a config.json too."""
        absent = (name for name in self.models() if name not in present)
        return [name for name in absent if not any(f"{name}/{each}" in self.files for each in _PREPROCESSING)]

    def is_of_transformers(self, component: str) -> bool:
        """Whether that library has saved the model. Otherwise diffusers has."""
        return CLASS_KEY not in self.config(component)

    def for_loading(self, present: Collection[str]) -> Contents:
        """The files of a pipeline that has only these models."""
        return self._without(self.without_weights(present))

    def for_native(self, present: Collection[str], in_float32: Collection[str]) -> Contents:
        """The files beside the weights of a native folder."""
        contents = self.for_loading(present)
        for name in present:
            config = self.config(name)
            if self.is_of_transformers(name):
                # Unless a type is asked for, diffusers loads its own models in float32, and transformers
                # takes the type that stands here. A pipeline of both types fails when it is called.
                changed = with_dtype(config, "float32")
            elif name in in_float32 and config.get("force_upcast") is False:
                changed = config | {"force_upcast": True}
            else:
                continue
            self._replace(contents, f"{name}/{CONFIG}", changed)
        return contents

    def for_export(self, defaults: Callable[[str], dict[str, Any]]) -> Contents:
        """The files beside the graphs, as Optimum looks for them. `defaults` are those of a model's class."""
        contents = self._without([name for name in _FOR_SAFETY if name in self.classes])
        for name in self.models():
            if name in _EXPORTED_CLASSES and not self.is_of_transformers(name):
                # For a key that an older file lacks, such as scaling_factor, Optimum has other defaults.
                self._replace(contents, f"{name}/{CONFIG}", defaults(name) | self.config(name))
        if config := contents.pop(f"vae/{CONFIG}", None):
            contents |= {f"vae_decoder/{CONFIG}": config, f"vae_encoder/{CONFIG}": config}
        # transformers 5 saves only a tokenizer.json, which Optimum's version 4 reads only with this class.
        fast = {
            name: [library, "CLIPTokenizerFast"]
            for name, (library, class_name) in self.classes.items()
            if class_name == "CLIPTokenizer" and f"{name}/vocab.json" not in self.files
        }
        if fast:
            index = contents[INDEX]
            contents[INDEX] = (index if isinstance(index, dict) else self.index) | fast
        return contents

    def export_obstacle(self) -> str | None:
        """Why the pipeline has no layout of graphs, if it hasn't."""
        models = [
            name for name in self.models() if name not in self.without_tensors() and name != SAFETY_CHECKER
        ]
        others = [name for name in models if self.classes[name][1] not in _EXPORTED_CLASSES.get(name, ())]
        if "unet" in models and not others:
            return None
        described = listing(f"{name} ({self.classes[name][1]})" for name in others) or "no unet"
        return f"only a UNet with a KL autoencoder and CLIP is exported, and this pipeline has {described}"

    def without_tensors(self) -> list[str]:
        """The tokenizers and processors that have a config.json."""
        return [name for name in self.models() if name not in self.without_weights(())]

    def _without(self, components: Collection[str]) -> Contents:
        contents: Contents = {
            name: file for name, file in self.files.items() if name.partition("/")[0] not in components
        }
        index = self.index | {name: [None, None] for name in (*components, *self._removed)}
        if SAFETY_CHECKER in (*components, *self._removed) and "requires_safety_checker" in index:
            index["requires_safety_checker"] = False
        self._replace(contents, INDEX, index)
        for name in self.models():
            if name not in components:
                self._replace(contents, f"{name}/{CONFIG}", self.config(name))
        return contents

    def _replace(self, contents: Contents, name: str, settings: dict[str, Any]) -> None:
        """Give a file these settings, less the path that it was loaded from. Unchanged, it stays a copy."""
        settings = {key: value for key, value in settings.items() if key != "_name_or_path"}
        if settings != read_config(self.files[name], name):
            contents[name] = settings

    def _move_into_subfolders(self) -> str | None:
        """diffusers looks at the top for a component without a subfolder. Returns the model that is there."""
        model = None
        for file in (CONFIG, "scheduler_config.json"):
            if file not in self.files:
                continue
            class_name = read_config(self.files[file], file).get(CLASS_KEY)
            for name, (_, listed) in self.classes.items():
                is_its_own = listed == class_name or (name, file) == ("scheduler", "scheduler_config.json")
                if is_its_own and file in self.files and f"{name}/{file}" not in self.files:
                    self.files[f"{name}/{file}"] = self.files.pop(file)
                    model = name if file == CONFIG else model
        return model


def write_contents(contents: Contents, folder: Path) -> None:
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            copy_file(content, folder / name)
        else:
            (folder / name).write_bytes(config_bytes(content))


def check_contents(contents: Contents, folder: Path, spec: ModelSpec) -> None:
    """Raise CheckError unless the folder has these files."""
    for name, content in contents.items():
        file = folder / name
        if not file.is_file():
            raise CheckError(f"it lacks {name}")
        if isinstance(content, Path):
            is_right = is_copy(name, content, file, spec)
        else:
            is_right = file.read_bytes() == config_bytes(content)
        if not is_right:
            raise CheckError(f"its {name} is not the source's")
