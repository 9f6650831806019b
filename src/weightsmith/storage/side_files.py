"""Which files of a model's folder go with the model, besides those that its kind names.

Everything does, unless it is known to be weights, training state, data, code or private.
The rules use only names and sizes, so they hold for a remote folder too.
"""

import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

# In bytes. A larger recording or document is left out. A larger subfolder is too, unless it has few files.
LARGEST = 64 * 2**20
FEW_FILES = 20
# A subfolder with more files than this is a data set.
MOST_FILES = 1000
# Beside a checkpoint that is named as a file, the folder may hold anything. Only these files are taken,
# and the licence if the folder has one of the marks.
_SETTINGS_SUFFIX = "_config.json"
# In a folder with this file, the subfolders that have weights are parts of the model.
PIPELINE_INDEX = "model_index.json"
# A folder with one of these files holds a model.
MODEL_MARKS = frozenset({"config.json", "adapter_config.json", PIPELINE_INDEX})
PROJECT_FILES = frozenset({"dodo.py", "pyproject.toml", "setup.py", "package.json", "pyvenv.cfg"})
_PERSONAL_FOLDERS = frozenset({"downloads", "desktop", "documents"})


def _names(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


def _with_word(words: str) -> str:
    """A pattern for the names in which one of these words stands by itself."""
    return rf"(.*[^a-z])?({words})([^a-z].*)?"


_WEIGHTS = _names(
    r".*\.(safetensors|sft|bin|pt|pth|ckpt|npz|distcp|h5|hdf5|keras|msgpack|ot|pdparams|nemo)",
    r".*\.(dduf|tensors)",
    r".*\.index(\.[^.]+)?\.json",
    r".*\.(ckpt|safetensors|pt|pth)[.-](?!json$|ya?ml$|txt$|md$).*",
    r".*\.data-\d+-of-\d+",
    _with_word("model|weights|params|checkpoint") + r"\.(pkl|pickle|npy|joblib)",
)
_EXPORTS = _names(
    r".*\.(onnx|ort|gguf|ggml|llamafile|tflite|litertlm|pte|ptd|pt2|ptl|torchscript|pb|engine|plan|trt|mlmodel)",
    r".*\.(mnn|rknn|param|pdmodel|pdiparams|task)",
    r".*\.onnx[._]data(_\d+)?",
    r"openvino_.*\.xml",
    # What `weightsmith` writes beside each artifact.
    r".*\.manifest\.json",
)
# These say how other files store the weights, so they would mislead a loader of ours.
_ABOUT_WEIGHTS = _names(
    r"(adapter|quantize|quantization|quant|hf_quant|ort|openvino|genai)_config\.json",
    r"(sha\d+|md5)sums?(\.txt)?|checksums?(\..*)?|checklist\.chk|.*\.(sha256|md5|sig)",
)
_TRAINING_STATE = _names(
    r"(trainer|training|train)_(state|args|arguments|config|params)\..*|(args|hparams)\.(json|ya?ml)",
    r"(optimizer|scaler|rng_state|random_states?|custom_checkpoint)([^a-z].*)?|scheduler(_\d+)?\.pkl",
    r"latest|latest_checkpointed_iteration\.txt|checkpoint|(ds|deepspeed)_config.*",
    r".*\.(log|out|err|pid)(\.\d+)?|.*tfevents.*|(.*[^a-z])?(step|epoch|iter)[-_=]?\d+([^a-z].*)?",
    _with_word("logs?|logging|stdout|stderr") + r"(?<!config)\.(txt|json|jsonl|csv|tsv)",
    _with_word("results?|metrics|predictions|loss|losses|history|emissions")
    + r"(?<!config)\.(txt|json|jsonl|csv|tsv|png)",
)
_SPLITS = "train|training|dev|val|valid|validation|test|eval|data|datasets?|corpus"
_DATA = _names(
    r".*\.(zip|tar|tgz|gz|bz2|xz|zst|7z|rar|arrow|parquet|tfrecords?|jsonl|ndjson|db|sqlite3?)",
    _with_word(_SPLITS) + r"(?<!config)\.(txt|json|csv|tsv|xlsx?|conll)",
)
_MEDIA = _names(r".*\.(mp[34]|mov|webm|mkv|avi|gif|png|jpe?g|tiff?|wav|flac|pdf)")
_CODE = _names(r".*\.(py|pyc|pyi|ipynb|sh|slurm|sbatch|so|dll|dylib|exe|whl)")
_UNFINISHED = _names(
    r".*\.(tmp|temp|part|partial|incomplete|crdownload|lock|bak|old|swp|orig)|.*~|thumbs\.db"
)
_PRIVATE = _names(
    r"\..*|.*\.(env|pem|key|p12|pfx|keystore)|id_(rsa|dsa|ecdsa|ed25519).*|netrc",
    r"kaggle\.json|.*\.(conf|cfg|ini|ovpn)|(env|environ|environment|auth)(\.(txt|json|ya?ml))?",
    _with_word("secrets?|credentials?|passwords?|cookies?|api[-_]?keys?|service[-_]?account"),
    r"((hf|hub|access|auth|api|github|wandb)[-_])?(token|key)(\.(txt|json|ya?ml))?|stored_tokens",
)
_OTHER_FOLDERS = _names(
    # Other exports.
    _with_word("onnx|openvino|coreml|tflite|litert|gguf|tensorrt|ncnn|executorch|mlx"),
    r".*\.(mlpackage|mlmodelc)|saved_model",
    # A training run's.
    _with_word("checkpoints?|ckpts?|logs?|runs|wandb|mlruns|tensorboard"),
    r"(.*[^a-z])?(step|epoch|iter|version)[-_=]?\d+([^a-z].*)?|tb|eval|results|predictions|samples",
    _SPLITS,
    # The pictures that DreamBooth trains on, which are often of people.
    _with_word(
        "(instance|class|reg|regularization|train|training)[-_ ]?(images?|imgs?|pictures|photos|data)"
    ),
    r"__pycache__|__macosx|node_modules|cache|tmp|lost\+found",
)
_LICENSES = _names(
    _with_word(
        "(un)?licen[cs]es?|copying|copyright|patents|eula"
        "|(use|usage)[-_ ]policy|terms[-_ ]of[-_ ](use|service)"
    ),
    r"((.*[^a-z])?notices?([-_ ](model|weights))?|terms)(\.\w+)?",
)
# A licence's name may end in anything, as LICENSE.MIT does, so these endings rule a file out.
_NOT_PROSE = _names(
    r".*\.(jsonl?|ya?ml|toml|xml|[ct]sv|npy|pkl|dat|lic|names|png|jpe?g|gif|webp|svg|wav|mp[34]|zip|gz|tar)",
    r".*licen[cs]e[-_ ]?plate.*",
)
_NOT_LICENSES = (_NOT_PROSE, _WEIGHTS, _EXPORTS, _CODE, _UNFINISHED, _PRIVATE)
_NOT_SIDE_FILES = (_WEIGHTS, _EXPORTS, _ABOUT_WEIGHTS, _TRAINING_STATE, _DATA, _CODE, _UNFINISHED, _PRIVATE)


class Entry(NamedTuple):
    """A file or a subfolder."""

    name: str
    # In bytes. None for a folder.
    size: int | None


# Lists one folder, given its path in the model's folder: empty, or ending in a slash.
ListFolder = Callable[[str], Iterable[Entry]]


def side_files(list_folder: ListFolder, is_models_own: bool) -> list[str]:
    """The side files' names, sorted. Of a folder that is not the model's own, only settings are taken."""
    entries = list(list_folder(""))
    found = [name for name, size in entries if size is not None and _is_side_file(name, size)]
    if not is_models_own:
        has_mark = any(name in MODEL_MARKS for name, _ in entries)
        return sorted(
            name for name in found if name.endswith(_SETTINGS_SUFFIX) or (has_mark and is_license(name))
        )
    is_pipeline = PIPELINE_INDEX in found
    for name, size in entries:
        if size is None and _may_hold_side_files(name):
            found += _in_subfolder(list_folder, name, is_pipeline)
    return sorted(found)


def local_side_files(folder: Path, root: Path, avoided: Iterable[str], is_models_own: bool) -> list[str]:
    """As `side_files`, on this machine. `root` is the project, and `avoided` are its folders for outputs."""
    if not folder.is_dir() or _holds_other_things(folder.resolve(), root.resolve()):
        return []
    outputs = {(root / name).resolve() for name in avoided}
    return side_files(lambda below: local_entries(folder, below, outputs), is_models_own)


def is_license(name: str) -> bool:
    """Whether a file has the name of a licence, a notice or terms of use."""
    return bool(_LICENSES.fullmatch(name)) and not any(names.fullmatch(name) for names in _NOT_LICENSES)


def is_personal_folder(folder: Path) -> bool:
    """Whether a resolved path is a home folder, Downloads, the temporary folder or the like."""
    home = Path(os.path.expanduser("~")).resolve()
    temporary = Path(tempfile.gettempdir()).resolve()
    if home.is_relative_to(folder) or temporary.is_relative_to(folder):
        return True
    return folder.name.lower() in _PERSONAL_FOLDERS


def _is_side_file(name: str, size: int) -> bool:
    if is_license(name):
        return True
    if size > LARGEST and _MEDIA.fullmatch(name):
        return False
    return not any(names.fullmatch(name) for names in _NOT_SIDE_FILES)


def _may_hold_side_files(folder: str) -> bool:
    return not (_OTHER_FOLDERS.fullmatch(folder) or _PRIVATE.fullmatch(folder))


def _in_subfolder(list_folder: ListFolder, top: str, is_pipeline: bool) -> list[str]:
    """The side files below one subfolder. It has none if it is another model, a project or a data set."""
    names: list[str] = []
    sizes: dict[str, int] = {}
    folders = [f"{top}/"]
    while folders:
        folder = folders.pop()
        for name, size in list_folder(folder):
            if size is None:
                if _may_hold_side_files(name):
                    folders.append(f"{folder}{name}/")
                continue
            names.append(name)
            if _is_side_file(name, size):
                sizes[folder + name] = size
            if name in PROJECT_FILES or len(names) > MOST_FILES:
                return []
    if sum(sizes.values()) > LARGEST and len(sizes) > FEW_FILES:
        return []
    has_weights = any(map(_WEIGHTS.fullmatch, names))
    if is_pipeline and has_weights:
        return list(sizes)
    if has_weights or any(map(_EXPORTS.fullmatch, names)):
        return []
    return list(sizes)


def _holds_other_things(folder: Path, root: Path) -> bool:
    """Whether a model can only be a guest in this folder: a project, a home folder, Downloads or the like."""
    if root.is_relative_to(folder) or is_personal_folder(folder):
        return True
    return any(os.path.exists(folder / name) for name in PROJECT_FILES)


def local_entries(top: Path, below: str, outputs: Collection[Path]) -> Iterator[Entry]:
    """The readable entries of the folder `below` in `top`, less `outputs` and links to unrelated files."""
    try:
        names = os.listdir(top / below)
    except OSError:
        return
    for name in names:
        path = top / below / name
        if not os.access(path, os.R_OK):
            continue
        if path.is_symlink() and not _is_link_to_own(path, top):
            continue
        try:
            if path.is_file():
                yield Entry(name, path.stat().st_size)
            elif path.is_dir() and path.resolve() not in outputs:
                yield Entry(name, None)
        except FileNotFoundError:
            # A training run has removed it meanwhile.
            continue


def _is_link_to_own(link: Path, top: Path) -> bool:
    """Whether a link stands for a part of the model. One in a cloned repository may lead to any file."""
    target = link.resolve()
    if target.is_dir():
        # Pipelines share their components in this way.
        is_component = link.parent == top and (top / PIPELINE_INDEX).is_file()
        return is_component and any(target.glob("*config.json")) and not _PRIVATE.fullmatch(target.name)
    # The Hub's cache, git-annex and DVC keep each file under its digest.
    if re.search(r"[0-9a-f]{30}", target.name):
        return True
    if target.is_relative_to(top.resolve()):
        return not any(map(_PRIVATE.fullmatch, target.relative_to(top.resolve()).parts))
    # A copy that is made of links, as by `cp -rs`, has the same names.
    return target.name == link.name and not any(map(_PRIVATE.fullmatch, target.parts))
