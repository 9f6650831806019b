"""Where the recipe makes the model differently from what the checkpoint says about its training."""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.entries import inside, is_mapping, plain_entry, top_entries
from weightsmith.errors import WeightsmithError
from weightsmith.models.saved_arguments import as_json

# These hold what a constructor was given. The others hold a whole run's settings, perhaps the model's too.
_ARGUMENTS = ("hyper_parameters", "hparams", "init_args", "model_args", "model_kwargs", "model_params")
_SETTINGS = ("args", "config", "cfg", "conf", "opt", "opts", "hps", "model_config", "model_cfg", "metadata")
_MODEL_PARTS = ("model", "net", "network", "arch", "params", *_ARGUMENTS, *_SETTINGS)

# Words in the name of an argument that matters only to training, to initialisation or to the machine.
_IDLE_WORDS = re.compile(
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


@dataclass(frozen=True)
class Contradiction:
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
    """`model` is what `with_saved_arguments` gave, and `defaults` are those of the target's signature."""
    places = dict(_places(top_entries(checkpoint), "", (*_ARGUMENTS, *_SETTINGS), 3))
    written = as_json(model)
    # A positional argument may stand for any of the defaults.
    left_out = (
        {} if written.get("_args_") else {n: v for n, v in (defaults or {}).items() if n not in written}
    )
    return [*_compare(written, "model", places, False), *_compare(left_out, "model", places, True)]


def _places(
    entries: Mapping[str, Any], parent: str, names: tuple[str, ...], levels: int
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for name in names if levels else ():
        if found := _mapping(entries.get(name)):
            yield parent + name, found
            yield from _places(found, f"{parent}{name}/", _MODEL_PARTS, levels - 1)


def _mapping(node: Any) -> Mapping[str, Any]:
    with contextlib.suppress(WeightsmithError):
        return inside(node) if is_mapping(node) else {}
    return {}


def _compare(
    arguments: Mapping[Any, Any], key: str, places: Mapping[str, Mapping[str, Any]], is_default: bool
) -> Iterator[Contradiction]:
    for name, value in arguments.items():
        if str(name).startswith("_") or _IDLE_WORDS.search(str(name).lower()):
            continue
        nodes = {f"{place}/{name}": found[str(name)] for place, found in places.items() if str(name) in found}
        if isinstance(value, Mapping):
            inner = {place: _mapping(node) for place, node in nodes.items()}
            inner |= {f"{at}/init_args": _mapping(found.get("init_args")) for at, found in inner.items()}
            # A constructor that takes one config has it saved without that argument's name.
            inner = inner or (dict(places) if name in _MODEL_PARTS else {})
            yield from _compare(value, f"{key}.{name}", inner, is_default)
            continue
        verdicts = {}
        for place, node in nodes.items():
            with contextlib.suppress(WeightsmithError):
                saved = plain_entry(node)
                # Among a run's settings, None means "not given", and a default of None "work it out".
                if (saved is not None and value is not None) or place.split("/")[-2] in _ARGUMENTS:
                    verdicts[place] = _agree(value, saved), saved
        # One name may mean several things in a config, so one agreement is enough.
        if not any(agree for agree, _ in verdicts.values()):
            differing = [(place, saved) for place, (agree, saved) in verdicts.items() if agree is False]
            for place, saved in differing[-1:]:
                yield Contradiction(f"{key}.{name}", value, is_default, place, saved)


def _agree(ours: Any, saved: Any) -> bool | None:
    """None where the two can't be compared."""
    if isinstance(ours, list | tuple) or isinstance(saved, list | tuple):
        if not (isinstance(ours, list | tuple) and isinstance(saved, list | tuple)):
            # A size of 3 stands for (3, 3).
            items, one = (ours, saved) if isinstance(ours, list | tuple) else (saved, ours)
            verdicts = [_agree(item, one) for item in items] or [None]
        elif len(ours) != len(saved):
            return False
        else:
            verdicts = [_agree(*pair) for pair in zip(ours, saved, strict=True)]
        return False if False in verdicts else None if None in verdicts else True
    if not all(isinstance(each, str | int | float | None) for each in (ours, saved)):
        return None
    if ours is None or saved is None:
        # A saved None is often filled in by the constructor, with the value that the recipe now writes.
        return True if not ours and not saved else None if saved is None else False
    if isinstance(ours, str) and isinstance(saved, str):
        return None if re.search(r"[/\\]|\?\?\?", ours + saved) else _word(ours) == _word(saved)
    try:
        first, second = float(ours), float(saved)
    except (ValueError, OverflowError):
        return None
    return math.isclose(first, second, rel_tol=1e-6) or (math.isnan(first) and math.isnan(second))


def _word(text: str) -> str:
    """`leaky_relu` and `torch.nn.LeakyReLU` are one word."""
    return re.sub(r"^([a-z_]\w*\.)+(?=[a-z])|[\s_-]", "", text.lower())
