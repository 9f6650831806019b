"""A checkpoint of timm's train.py, and the config.json that its saved arguments amount to."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from weightsmith.checkpoints.entries import inside, plain_entry, top_entries
from weightsmith.errors import WeightsmithError

if TYPE_CHECKING:
    from weightsmith.checkpoints.checkpoint import Checkpoint
    from weightsmith.tensors.weights import Weights

# The script's options that it passes to `create_model`, with their names there.
_MODEL_OPTIONS = {
    "gp": "global_pool", "bn_eps": "bn_eps", "bn_momentum": "bn_momentum",
    "drop": "drop_rate", "drop_path": "drop_path_rate", "drop_block": "drop_block_rate",
}  # fmt: skip
_DATA_OPTIONS = (
    "in_chans",
    "input_size",
    "img_size",
    "mean",
    "std",
    "interpolation",
    "crop_pct",
    "crop_mode",
)
_OTHER_OPTIONS = ("model", "pretrained", "num_classes", "model_kwargs", "split_bn")
# Arguments of `create_model` that say where the first weights came from.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir")
# Entries of a `pretrained_cfg` that are true only of the weights that the run started from.
_OF_OTHER_WEIGHTS = (
    *("url", "file", "state_dict", "hf_hub_id", "hf_hub_filename", "source", "custom_load", "tag"),
    *("test_input_size", "test_crop_pct", "pool_size", "test_pool_size", "label_offset"),
)

# What an architecture's function passes when it is not asked for pretrained weights, and when it is.
PRETRAINED_BN_EPS = {"fbnetc_100": (1e-5, 1e-3)}


def training_arguments(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """The options that were given and that decide the model or its input. None if train.py didn't save it."""
    entries = top_entries(checkpoint)
    saved = inside(entries.get("args"))
    architecture = entries.get("arch")
    if "state_dict" not in entries or not isinstance(architecture, str) or saved.get("model") != architecture:
        return None
    names = (*_OTHER_OPTIONS, *_MODEL_OPTIONS, *_DATA_OPTIONS)
    arguments = {name: plain_entry(saved[name]) for name in names if saved.get(name) is not None}
    try:
        return dict(json.loads(json.dumps(arguments)))
    except TypeError as error:
        raise WeightsmithError(f"the checkpoint's `args` don't fit timm's config.json: {error}") from None


def registered_config(name: str) -> dict[str, Any] | None:
    """The config.json of a model that timm knows by name, such as resnet18.a1_in1k. None for any other."""
    try:
        import timm.models
    except Exception as error:
        # torchvision raises RuntimeError if it was built for another torch.
        raise WeightsmithError(f"timm can't be imported: {type(error).__name__}: {error}") from error

    name = timm.models.get_deprecated_models().get(name) or name
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        return None
    try:
        pretrained_cfg = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        # This version of timm doesn't have the tag.
        return None
    return {"architecture": architecture, "pretrained_cfg": pretrained_cfg.to_dict()}


def trained_config(start: dict[str, Any], arguments: dict[str, Any], weights: Weights) -> dict[str, Any]:
    """The config.json of a trained model. `start` is that of the model that the run was asked for."""
    given = arguments.get("model_kwargs", {})
    model_args = dict(start.get("model_args") or {})
    # A rate of zero is the script's default, which not every model takes.
    model_args |= {
        name: arguments[option]
        for option, name in _MODEL_OPTIONS.items()
        if option in arguments and arguments[option] != 0
    }
    model_args |= {name: value for name, value in given.items() if not name.startswith(_LOADING_ARGUMENTS)}
    if eps := PRETRAINED_BN_EPS.get(start["architecture"]):
        model_args.setdefault("bn_eps", eps[bool(arguments.get("pretrained"))])

    # Older files have the entries of pretrained_cfg at their top level.
    is_flat = "pretrained_cfg" not in start
    pretrained_cfg = start.get("pretrained_cfg", start) | given.get("pretrained_cfg_overlay", {})
    pretrained_cfg = {
        name: value
        for name, value in pretrained_cfg.items()
        if name not in (*_OF_OTHER_WEIGHTS, "architecture", "num_features", "labels")
    }
    start_classes = start.get("num_classes", pretrained_cfg.get("num_classes", 1000))
    classes = arguments.get("num_classes", model_args.get("num_classes", start_classes))
    model_args.pop("num_classes", None)
    start_size = list(pretrained_cfg.get("input_size", (3, 224, 224)))
    size = _input_size(start_size, arguments, model_args)
    pretrained_cfg |= _preprocessing(pretrained_cfg, arguments, size) | {"num_classes": classes}
    if size[0] != 3 or "in_chans" in model_args:
        model_args["in_chans"] = size[0]

    config = {"architecture": start["architecture"], "num_classes": classes}
    labels = {name: pretrained_cfg.pop(name, None) for name in ("label_names", "label_descriptions")}
    if classes == start_classes:
        labels |= {name: start[name] for name in labels if name in start}
        if is_flat and "labels" in start:
            labels["label_names"] = start["labels"]
        config |= {name: value for name, value in labels.items() if value}
    takes_size = pretrained_cfg.get("fixed_input_size") or "img_size" in model_args
    if takes_size and "img_size" not in given and {"img_size", "input_size"} & arguments.keys():
        sizes = [size[1:], model_args.get("img_size", start_size[1:])]
        model_args["img_size"] = _constructed_size(sizes, config, model_args, weights)
    # The trip through JSON makes lists of tuples, as reading the file back does.
    return dict(json.loads(json.dumps(config | {"model_args": model_args, "pretrained_cfg": pretrained_cfg})))


def _input_size(start_size: list[int], arguments: dict[str, Any], model_args: dict[str, Any]) -> list[int]:
    """The channels, height and width of the images that the model was trained on."""
    if "input_size" in arguments:
        return list(arguments["input_size"])
    channels = arguments.get("in_chans") or model_args.get("in_chans") or start_size[0]
    size = arguments.get("img_size") or arguments.get("model_kwargs", {}).get("img_size") or start_size[1:]
    if isinstance(size, int):
        return [channels, size, size]
    return [channels, *size]


def _preprocessing(start: dict[str, Any], arguments: dict[str, Any], size: list[int]) -> dict[str, Any]:
    """The size, mean, crop and so on of the run's validation images."""
    from timm.data import resolve_data_config

    channels = size[0]
    config = dict(resolve_data_config(arguments | {"input_size": size}, pretrained_cfg=start))
    for name in ("mean", "std"):
        # timm's loader averages statistics that are for another number of channels.
        if len(config[name]) != channels:
            config[name] = [sum(config[name]) / len(config[name])] * channels
    return config


def _constructed_size(
    sizes: list[Any], config: dict[str, Any], model_args: dict[str, Any], weights: Weights
) -> Any:
    """The `img_size` that the model was constructed with: the images' own, or else the architecture's.

    Older scripts didn't pass it on, which a model that takes any size survives. The weights show which.
    """
    import timm
    import torch

    if sizes[0] == sizes[1]:
        return sizes[0]
    with torch.random.fork_rng(devices=[]):
        module = timm.create_model(
            config["architecture"], num_classes=config["num_classes"], **model_args | {"img_size": sizes[0]}
        )
    shapes = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    if all(tensor.shape == shapes.get(name, tensor.shape) for name, tensor in weights.items()):
        return sizes[0]
    return sizes[1]
