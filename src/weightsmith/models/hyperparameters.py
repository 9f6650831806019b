"""Finding the arguments of a recipe's model that contradict the hyperparameters in its checkpoint."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.entries import inside, is_mapping, plain_entry, top_entries, with_references
from weightsmith.errors import WeightsmithError
from weightsmith.models.saved_arguments import as_json

# Entries of a checkpoint that hold what a constructor was given.
CONSTRUCTOR_ENTRIES = (
    "hyper_parameters",
    "hparams",
    "init_args",
    "model_args",
    "model_kwargs",
    "model_params",
)
# Entries that hold a whole run's settings, perhaps the model's too.
_SETTINGS = ("args", "config", "cfg", "conf", "opt", "opts", "hps", "model_config", "model_cfg", "metadata")
# Entries inside those, which may hold the model's settings.
_MODEL_PARTS = ("model", "net", "network", "arch", "params", *CONSTRUCTOR_ENTRIES, *_SETTINGS)
_DEEPEST_SETTING = 6

# Words in the name of an argument that matters only to training, to initialisation or to the machine.
_IGNORED_ARGUMENTS = re.compile(
    r"(^|_)("
    r"lr|lrs|learning_rate|weight_decay|wd|momentum|betas|beta[12]|nesterov|adam\w*|optim\w*|sched\w*|warmup"
    r"|milestones|patience|epochs?|(max|total|train|training)_(steps|iters)|batch_size|workers|seed|ema|grad\w*"
    r"|\w*dropout\w*|\w*drop|droprate|dropblock|droppath|stochastic_depth|loss\w*|criterion|smoothing|mixup"
    r"|cutmix|aug|augment\w*|class_weights?|pos_weight|train|training|trainable|freeze|frozen|finetune"
    r"|pretrained|weights|init|initializer|resume|checkpoint\w*|ckpt|path|dir|folder|file|filename|root|url"
    r"|device|devices|gpus?|cuda|dtype|precision|amp|fp16|bf16|compile|distributed|sync_bn|inplace|progress"
    r"|verbose|debug|log|logging|logger|wandb|cache|version|export|exportable|scriptable|onnx|flash"
    r"|attn_implementation|return_dict"
    r")(_|$)"
)

# A checkpoint's mappings of settings, by their places.
_Sections = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Contradiction:
    """An argument that has another value in the recipe than in the checkpoint."""

    # As in the recipe: `model.encoder.slope`.
    key: str
    value: Any
    # Whether the recipe leaves the argument out, so that `value` is the constructor's default.
    is_default: bool
    # As `_checkpoint_` would name it: `hyper_parameters/slope`.
    place: str
    saved: Any

    def __str__(self) -> str:
        how = "is left at its default," if self.is_default else "is"
        return (
            f"{self.key} {how} {self.value!r}, but the checkpoint has {self.saved!r}. "
            f"To use that, set it to {{_checkpoint_: {self.place}}}."
        )


def contradictions(
    model: Mapping[str, Any], checkpoint: Checkpoint, defaults: Mapping[str, Any] | None = None
) -> list[Contradiction]:
    """The arguments whose values differ from those that the checkpoint has under the same names.

    `model` is what `with_saved_arguments` gave, and `defaults` are those of the target's signature.
    """
    sections = saved_sections(checkpoint)
    written = as_json(model)
    found = list(_compare(written, "model", sections, is_default=False))
    # A positional argument may stand for any of the defaults.
    if defaults and not written.get("_args_"):
        unwritten = {name: value for name, value in defaults.items() if name not in written}
        found += _compare(unwritten, "model", sections, is_default=True)
    return found


def saved_sections(checkpoint: Checkpoint) -> _Sections:
    """The mappings that may hold the model's settings, by their places."""
    names = (*CONSTRUCTOR_ENTRIES, *_SETTINGS)
    return dict(_find_sections(_setting_entries(checkpoint), "", names, levels=3))


def saved_settings(checkpoint: Checkpoint) -> dict[str, str]:
    """All that `contradictions` may compare an argument with, as text by its place. It imports no model."""
    return dict(_settings_in(_setting_entries(checkpoint), "", _DEEPEST_SETTING))


def _setting_entries(checkpoint: Checkpoint) -> dict[str, Any]:
    entries = top_entries(checkpoint)
    return {
        name: with_references(entries[name]) for name in (*CONSTRUCTOR_ENTRIES, *_SETTINGS) if name in entries
    }


def _settings_in(entries: Mapping[str, Any], prefix: str, levels: int) -> Iterator[tuple[str, str]]:
    for name, node in entries.items():
        if not levels or _IGNORED_ARGUMENTS.search(str(name).lower()):
            continue
        if inner := _as_mapping(node):
            yield from _settings_in(inner, f"{prefix}{name}/", levels - 1)
            continue
        with suppress(WeightsmithError):
            value = plain_entry(node)
            # Only what can be compared agrees with itself.
            if _agree(value, value):
                yield f"{prefix}{name}", repr(value)


def _find_sections(
    entries: Mapping[str, Any], prefix: str, names: tuple[str, ...], levels: int
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The mappings under these names and the model's parts inside them, each with its place."""
    if not levels:
        return
    for name in names:
        if section := _as_mapping(entries.get(name)):
            yield prefix + name, section
            yield from _find_sections(section, f"{prefix}{name}/", _MODEL_PARTS, levels - 1)


def _as_mapping(node: Any) -> Mapping[str, Any]:
    """The node's entries. It has none if it is no mapping, or points to something that was not saved."""
    try:
        if not is_mapping(node):
            return {}
        return inside(node)
    except WeightsmithError:
        return {}


def _compare(
    arguments: Mapping[Any, Any], key: str, sections: _Sections, is_default: bool
) -> Iterator[Contradiction]:
    for argument, value in arguments.items():
        name = str(argument)
        if name.startswith("_") or _IGNORED_ARGUMENTS.search(name.lower()):
            continue
        nodes = {f"{place}/{name}": section[name] for place, section in sections.items() if name in section}
        if isinstance(value, Mapping):
            inner = _nested_sections(nodes)
            if not inner and name in _MODEL_PARTS:
                # A constructor that takes one config has it saved without that argument's name.
                inner = sections
            yield from _compare(value, f"{key}.{name}", inner, is_default)
        elif difference := _last_difference(value, nodes):
            place, saved = difference
            yield Contradiction(f"{key}.{name}", value, is_default, place, saved)


def _nested_sections(nodes: Mapping[str, Any]) -> _Sections:
    """Where the entries of a nested argument may be: in its nodes, or in their `init_args`."""
    sections = {place: _as_mapping(node) for place, node in nodes.items()}
    init_args = {
        f"{place}/init_args": _as_mapping(section.get("init_args")) for place, section in sections.items()
    }
    return sections | init_args


def _last_difference(value: Any, nodes: Mapping[str, Any]) -> tuple[str, Any] | None:
    """The place and value of the last node that differs from `value`, or None if any node agrees with it."""
    difference = None
    for place, node in nodes.items():
        try:
            saved = plain_entry(node)
        except WeightsmithError:
            # It is too large, or only the training code could work it out, so there is nothing to compare.
            continue
        # Among a run's settings, None means "not given", and a default of None "work it out".
        if (saved is None or value is None) and place.split("/")[-2] not in CONSTRUCTOR_ENTRIES:
            continue
        agrees = _agree(value, saved)
        if agrees:
            # One name may mean several things in a config, so one agreement is enough.
            return None
        if agrees is False:
            difference = place, saved
    return difference


def _agree(value: Any, saved: Any) -> bool | None:
    """Whether the recipe's value means the same as the saved one. None if the two can't be compared."""
    is_list = isinstance(value, list | tuple)
    saved_is_list = isinstance(saved, list | tuple)
    if is_list and saved_is_list:
        if len(value) != len(saved):
            return False
        return _all_agree([_agree(*pair) for pair in zip(value, saved, strict=True)])
    if is_list:
        return _each_item_agrees(value, saved)
    if saved_is_list:
        return _each_item_agrees(saved, value)
    return _scalars_agree(value, saved)


def _each_item_agrees(items: Sequence[Any], single: Any) -> bool | None:
    """For a list and a single value: a size of 3 stands for (3, 3)."""
    if not items:
        return None
    return _all_agree([_agree(item, single) for item in items])


def _all_agree(verdicts: list[bool | None]) -> bool | None:
    if False in verdicts:
        return False
    if None in verdicts:
        return None
    return True


def _scalars_agree(value: Any, saved: Any) -> bool | None:
    if not isinstance(value, str | int | float | None) or not isinstance(saved, str | int | float | None):
        return None
    if value is None or saved is None:
        if not value and not saved:
            return True
        # A saved None is often filled in by the constructor, with the value that the recipe writes.
        if saved is None:
            return None
        return False
    if isinstance(value, str) and isinstance(saved, str):
        # Paths differ between machines, and a Namespace may have kept OmegaConf's missing value.
        if re.search(r"[/\\]|\?\?\?", value + saved):
            return None
        return _normalized(value) == _normalized(saved)
    try:
        number = float(value)
        saved_number = float(saved)
    except (ValueError, OverflowError):
        return None
    if math.isnan(number) and math.isnan(saved_number):
        return True
    return math.isclose(number, saved_number, rel_tol=1e-6)


def _normalized(text: str) -> str:
    """The text without its case, separators and module path: `leaky_relu` equals `torch.nn.LeakyReLU`."""
    return re.sub(r"^([a-z_]\w*\.)+(?=[a-z])|[\s_-]", "", text.lower())
