"""How a kind's own library loads its native artifact, and what the artifact's files say about its task."""

import json
import keyword
import pickletools
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightsmith.models.kinds.transformers.files import CONFIG, PROCESSOR_FILES, TOKENIZER_FILES, has_any
from weightsmith.models.kinds.transformers.tasks import ALIASES, TASKS

# By the ending that transformers gives the names of its classes: the task, and their Auto class.
_HEADS = {
    "ForCausalLM": ("text-generation", "AutoModelForCausalLM"),
    "GPT2LMHeadModel": ("text-generation", "AutoModelForCausalLM"),
    "ForMaskedLM": ("fill-mask", "AutoModelForMaskedLM"),
    "ForSequenceClassification": ("text-classification", "AutoModelForSequenceClassification"),
    "ForTokenClassification": ("token-classification", "AutoModelForTokenClassification"),
    "ForQuestionAnswering": ("question-answering", "AutoModelForQuestionAnswering"),
    "ForImageClassification": ("image-classification", "AutoModelForImageClassification"),
    "ForObjectDetection": ("object-detection", "AutoModelForObjectDetection"),
    "ForSemanticSegmentation": ("image-segmentation", "AutoModelForSemanticSegmentation"),
    "ForDepthEstimation": ("depth-estimation", "AutoModelForDepthEstimation"),
    "ForAudioClassification": ("audio-classification", "AutoModelForAudioClassification"),
    "ForCTC": ("automatic-speech-recognition", "AutoModelForCTC"),
    "WhisperForConditionalGeneration": ("automatic-speech-recognition", "AutoModelForSpeechSeq2Seq"),
}
_TEXT_TO_IMAGE = ("StableDiffusionPipeline", "StableDiffusionXLPipeline", "FluxPipeline")


@dataclass(frozen=True)
class ModelFolder:
    """A file or a folder of a release that belongs to a recipe with a kind."""

    release: Path
    # In the release.
    path: str
    # Of the files in it.
    names: tuple[str, ...]
    # The recorded recipe's `kind`. It is empty if there is none.
    kind: Mapping[str, Any]

    def settings(self, name: str) -> dict[str, Any]:
        """The object in one of its JSON files. It is empty if there is none."""
        if name not in self.names:
            return {}
        try:
            data = json.loads((self.release / self.path / name).read_bytes())
        except ValueError:
            return {}
        return data if isinstance(data, dict) else {}

    @property
    def architecture(self) -> str:
        """The transformers class that its configuration names."""
        names = self.settings(CONFIG).get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    @property
    def sentence_class(self) -> str | None:
        """The class of sentence-transformers that it was saved by, unless it has another task by now."""
        if "modules.json" not in self.names:
            return None
        name = self.settings("config_sentence_transformers.json").get("model_type", "SentenceTransformer")
        if name in ("CrossEncoder", "SparseEncoder"):
            return str(name)
        task = self.kind.get("task")
        has_other_task = task and ALIASES.get(task, task) != "feature-extraction"
        if name != "SentenceTransformer" or has_other_task or self.architecture.endswith("Classification"):
            return None
        return "SentenceTransformer"


def literal(text: str) -> str:
    """A Python string on one line, in double quotes unless it has some."""
    if '"' in text or "'" in text:
        return repr(text)
    return f'"{repr(text)[1:-1]}"'


def library_of(folder: ModelFolder) -> str | None:
    """The Hub's name for the library that opens a native artifact."""
    if folder.sentence_class:
        return "sentence-transformers"
    name = folder.kind.get("name")
    if name == "lightning":
        return "pytorch"
    if name in ("transformers", "diffusers", "timm", "ultralytics"):
        return str(name)
    return None


def task_of(folder: ModelFolder) -> str | None:
    """The Hub's name for the task that the folder's configuration shows."""
    if folder.sentence_class:
        return "sentence-similarity" if folder.sentence_class == "SentenceTransformer" else None
    config = folder.settings(CONFIG)
    if folder.kind.get("name") == "timm" and config:
        return "image-classification" if config.get("num_classes") else "image-feature-extraction"
    if folder.settings("model_index.json").get("_class_name") in _TEXT_TO_IMAGE:
        return "text-to-image"
    head = _head_of(folder)
    # Models of speech have this ending too.
    if head is None or (head[0] == "text-classification" and has_any(folder.names, PROCESSOR_FILES)):
        return None
    return head[0]


def native_code(folder: ModelFolder, variant: str | None, constructor: Mapping[str, Any]) -> str | None:
    """Python that opens a native artifact. `constructor` is the recipe's `model`. None for other kinds."""
    # Without the dot, a path that isn't there would be looked up on the Hub.
    path = literal(f"./{folder.path}")
    with_variant = f", variant={literal(variant)}" if variant else ""
    name = folder.kind.get("name")
    if sentence_class := folder.sentence_class:
        keywords = _trust(folder)
        if variant:
            keywords += f', model_kwargs={{"variant": {literal(variant)}}}'
        load = f"model = {sentence_class}({path}{keywords})"
        return f"from sentence_transformers import {sentence_class}\n\n{load}"
    if name == "transformers":
        model_class = _transformers_class(folder)
        load = f"model = {model_class}.from_pretrained({path}{with_variant}{_trust(folder)})"
        return _from_transformers(folder, {model_class: load})
    if name == "diffusers":
        load = f"pipeline = DiffusionPipeline.from_pretrained({path}{with_variant})"
        return f"from diffusers import DiffusionPipeline\n\n{load}"
    if name == "timm":
        location = literal(f"local-dir:{folder.path}")
        return (
            f"import timm\n\nmodel = timm.create_model({location}, pretrained=True).eval()\n"
            "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))"
        )
    if name == "ultralytics":
        return f"from ultralytics import YOLO\n\nmodel = YOLO({path})"
    if name == "lightning":
        return _lightning_code(folder, constructor)
    return None


def preprocessor_code(folder: ModelFolder) -> str | None:
    """Python that opens the tokenizer or the processor beside a transformers model's graphs."""
    if folder.kind.get("name") != "transformers":
        return None
    return _from_transformers(folder, {})


def import_line(target: str) -> tuple[str, str] | None:
    """The statement that imports a recipe's `_target_`, and the name that it then has."""
    module, _, name = target.rpartition(".")
    if not module or not all(
        part.isidentifier() and not keyword.iskeyword(part) for part in target.split(".")
    ):
        return None
    return f"from {module} import {name}", name


def _from_transformers(folder: ModelFolder, loads: dict[str, str]) -> str | None:
    """The code for these statements by their classes, and for the folder's tokenizer or processor."""
    arguments = f"{literal(f'./{folder.path}')}{_trust(folder)}"
    if has_any(folder.names, PROCESSOR_FILES):
        loads = loads | {"AutoProcessor": f"processor = AutoProcessor.from_pretrained({arguments})"}
    elif has_any(folder.names, TOKENIZER_FILES):
        loads = loads | {"AutoTokenizer": f"tokenizer = AutoTokenizer.from_pretrained({arguments})"}
    if not loads:
        return None
    return "\n".join([f"from transformers import {', '.join(loads)}", "", *loads.values()])


def _transformers_class(folder: ModelFolder) -> str:
    config = folder.settings(CONFIG)
    head = _head_of(folder)
    task = folder.kind.get("task")
    if task and (known := TASKS.get(ALIASES.get(task, task))):
        if head and head[1] in known.classes:
            return head[1]
        return next(iter(known.classes))
    if folder.kind.get("trust_remote_code") and isinstance(config.get("auto_map"), dict):
        for auto_class, target in config["auto_map"].items():
            if auto_class.isidentifier() and str(target).endswith(f".{folder.architecture}"):
                return str(auto_class)
    # An Auto class takes the first of its family's models, which for sound may be another.
    if head and task_of(folder):
        return head[1]
    if folder.architecture.isidentifier():
        return folder.architecture
    return "AutoModel"


def _head_of(folder: ModelFolder) -> tuple[str, str] | None:
    return next((head for ending, head in _HEADS.items() if folder.architecture.endswith(ending)), None)


def _trust(folder: ModelFolder) -> str:
    return ", trust_remote_code=True" if folder.kind.get("trust_remote_code") else ""


def _lightning_code(file: ModelFolder, constructor: Mapping[str, Any]) -> str | None:
    imported = import_line(str(constructor.get("_target_")))
    if imported is None:
        return None
    statement, name = imported
    arguments = f'{literal(file.path)}, map_location="cpu"'
    if _has_pickled_objects(file.release / file.path):
        arguments += ", weights_only=False"
    # The file can't hold the objects that the recipe makes, so its consumer makes them too.
    objects = {key: value for key, value in constructor.items() if "'_target_':" in repr(value)}
    if not objects:
        return f"{statement}\n\nmodel = {name}.load_from_checkpoint({arguments}).eval()"
    return (
        f"from hydra.utils import instantiate\n{statement}\n\n"
        f'objects = instantiate({objects!r}, _convert_="all")\n'
        f"model = {name}.load_from_checkpoint({arguments}, **objects).eval()"
    )


def _has_pickled_objects(checkpoint: Path) -> bool:
    """Whether torch's safe loader would refuse a file, as it does one with a Namespace."""
    try:
        with zipfile.ZipFile(checkpoint) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        names = [str(value) for code, value, _ in pickletools.genops(pickled) if code.name == "GLOBAL"]
    except (OSError, ValueError, StopIteration, zipfile.BadZipFile):
        return False
    return not all(
        name.startswith(("torch ", "torch.", "collections OrderedDict", "_codecs ")) for name in names
    )
