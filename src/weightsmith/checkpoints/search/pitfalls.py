"""Things about a checkpoint that are easily missed and would give a wrong model.

Most become findings, which `inspect` and builds both report. Weights that are incomplete are refused.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.limits import Malformed
from weightsmith.checkpoints.search.candidates import WeightsCandidate, tensor_groups
from weightsmith.checkpoints.search.quantized import scaled_weights
from weightsmith.checkpoints.search.roles import is_ema, may_be_ema, role_of
from weightsmith.checkpoints.tree import BRANCHES, Unreadable, children, is_module
from weightsmith.errors import WeightsmithError, listing
from weightsmith.findings import Finding
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights
from weightsmith.text import counted

_NORM_NAMES = {
    "weight_norm": re.compile(r"(^|\.)(weight_g|parametrizations\.\w+\.original0)$"),
    "spectral_norm": re.compile(r"(^|\.)(weight_u|parametrizations\.\w+\.0\._u)$"),
}
# What models call their parameters. Empty tensors of other names are common: they mark a device, or wait
# for an observer's values.
_PARAMETER = re.compile(
    r"weight|bias|emb|token|proj|kernel|gamma|beta|lambda|scale|table|quer(?:y|ies)|latents|expert|lora_"
    r"|^original\d*$|^A_log$|^[wWb]\d*(?:_|$)"
)
_LORA_NAME = re.compile(r"\.lora_(embedding_)?A\b")
# More tensors or bytes than this are not strays in a configuration file.
_MOST_STRAY_TENSORS = 16
_MOST_STRAY_BYTES = 1 << 16
# With this many plain values for each tensor, a file is not mainly about its tensors.
_VALUES_PER_TENSOR = 8
# Each prefix that is tried costs a pass over all names.
_MOST_EMA_PREFIXES = 8


class SwappedEma(NamedTuple):
    """A checkpoint whose `state_dict` holds the averaged (EMA) weights and not the raw ones."""

    saved_by: str
    raw_place: str


def checkpoint_findings(
    checkpoint: Checkpoint, place: str, weights: Weights, with_masks: bool
) -> list[Finding]:
    """Findings that suggest that the weights at `place` are not the ones that the user wants.

    `with_masks` reports masks by their names alone. A build reads their values instead.
    """
    findings = swapped_ema_findings(checkpoint)
    if with_masks:
        findings += _unapplied_mask_findings(checkpoint, place, weights)
    findings += _unused_ema_findings(checkpoint, place, weights)
    findings += _stray_tensor_findings(checkpoint, weights)
    return findings


def state_dict_findings(weights: Mapping[str, Tensor]) -> list[Finding]:
    """Findings about the tensors themselves: empty placeholders, and averages under a prefix.

    Pass the weights as they would be shipped, so that a recipe that deals with a finding silences it.
    Look only at names, shapes and dtypes: `inspect` calls this too, and reads no tensor.
    """
    return [
        *_empty_tensor_findings(weights),
        *_averaged_model_findings(weights),
        *_raw_and_ema_findings(weights),
    ]


def option_findings(weights: Mapping[str, Tensor]) -> list[Finding]:
    """Findings that point out the `source` options that apply to these weights, for writing a recipe."""
    findings = []
    if folds := possible_folds(weights):
        message = f"Some weights are stored in parts. source.fold: [{', '.join(folds)}] makes them plain."
        findings.append(Finding("can-fold", message))
    if any(map(_LORA_NAME.search, weights)):
        message = "This has the tensors of a LoRA adapter. source.lora merges it into its base."
        findings.append(Finding("has-adapter", message))
    return findings


def loader_findings(checkpoint: Checkpoint, node: Any, kept: Collection[str] = ()) -> list[Finding]:
    """What the checkpoint's usual loader would miss in a file with only `node` and the `kept` entries."""
    top = children(checkpoint.tree)
    findings = []
    if is_module(node):
        message = (
            f"The weights come from a whole pickled module ({node.kind}), and are written as a state dict. "
            "A loader that wants the module back, as YOLOv5's and YOLOv8's do, can't read that: "
            "build the model and call load_state_dict."
        )
        findings.append(Finding("pickled-module", message))
    if all(key in top for key in ("weight", "config", "sr", "f0")) and "config" not in kept:
        keys = ", ".join(key for key in ("config", "sr", "f0", "version") if key in top)
        message = f"RVC's loader needs more than the weights: envelope: {{weights: weight, copy: [{keys}]}}"
        findings.append(Finding("rvc-loader", message))
    return findings


def swapped_ema_findings(checkpoint: Checkpoint) -> list[Finding]:
    """A finding if the checkpoint's `state_dict` holds the EMA weights."""
    swap = swapped_ema(checkpoint)
    if swap is None:
        return []
    message = (
        f"{swap.saved_by} swaps the two when it saves: state_dict holds the EMA weights, "
        f"and {swap.raw_place} the raw ones."
    )
    return [Finding("swapped-ema", message)]


def swapped_ema(checkpoint: Checkpoint) -> SwappedEma | None:
    """Recognize the frameworks that save the EMA weights under `state_dict`."""
    top = children(checkpoint.tree)
    if "state_dict" in top and "ema_state_dict" in top and ("meta" in top or "message_hub" in top):
        return SwappedEma("mmengine's EMA hook", "ema_state_dict")
    if all(key in top for key in ("state_dict", "current_model_state", "averaging_state")):
        return SwappedEma("Lightning's WeightAveraging", "current_model_state")
    return None


def possible_folds(weights: Mapping[str, Tensor]) -> list[str]:
    """The values of `source.fold` that would change these weights."""
    folds = [kind for kind, pattern in _NORM_NAMES.items() if any(map(pattern.search, weights))]
    if scaled_weights(weights):
        folds.append("scales")
    return folds


def averaged_model_prefix(weights: Mapping[str, Tensor]) -> str | None:
    """The prefix of the model's own names, if this is the state dict of torch's AveragedModel."""
    counters = [name for name in weights if name == "n_averaged" or name.endswith(".n_averaged")]
    if len(counters) != 1:
        return None
    prefix = counters[0].removesuffix("n_averaged") + "module."
    others = weights.keys() - counters
    if others and all(name.startswith(prefix) for name in others):
        return prefix
    return None


def mask_groups(checkpoint: Checkpoint, weights: Weights) -> dict[str, dict[str, Tensor]]:
    """What may be masks for the `weights`, by place: tensors of their shapes, with `mask` on their path.

    Masks that are nested by layer count as one group, with dotted names.
    """
    if not any(isinstance(entry, BRANCHES) for entry in children(checkpoint.tree).values()):
        return {}
    own = set(weights.values())
    groups: dict[str, dict[str, Tensor]] = {}
    for group in _groups_shaped_like(checkpoint, None, weights):
        masks = {name: mask for name, mask in group.tensors.items() if isinstance(mask, Tensor)}
        if not own.isdisjoint(masks.values()):
            continue
        keys = group.place.split("/")
        levels = [level for level, key in enumerate(keys) if "mask" in key.lower()]
        if levels and masks.keys() <= {"weight", "bias"}:
            place, layer = "/".join(keys[: levels[-1] + 1]), keys[levels[-1] + 1 :]
            groups.setdefault(place, {}).update({".".join([*layer, name]): masks[name] for name in masks})
        elif levels or all("mask" in name.lower() for name in masks):
            groups.setdefault(group.place, {}).update(masks)
    return groups


def mask_place(checkpoint: Checkpoint, place: str, weights: Weights) -> str | None:
    """Where the checkpoint has named masks for the weights at `place`."""
    for found, masks in mask_groups(checkpoint, weights).items():
        if found != place and is_mask_place(found) and not all(name.isdecimal() for name in masks):
            return found
    return None


def refuse_partial_weights(checkpoint: Checkpoint, entries: Mapping[str, Any]) -> None:
    """Refuse what looks like a state dict, but would make a broken model."""
    if _is_zero_partition(children(checkpoint.tree), entries):
        raise WeightsmithError(
            f"{checkpoint.path} doesn't hold the model's weights: DeepSpeed ZeRO leaves empty placeholders, "
            "and splits the values over its ranks' files. Run DeepSpeed's zero_to_fp32.py on the "
            "checkpoint's folder, and use the file that it writes."
        )
    for name, value in entries.items():
        if "flat_param" in name and name.rpartition(".")[2].lstrip("_").startswith("flat_param"):
            raise WeightsmithError(
                f"{checkpoint.path}: {name!r} is FSDP's flattened parameter, and the file doesn't say how to "
                "split it. Save the model again with StateDictType.FULL_STATE_DICT or SHARDED_STATE_DICT."
            )
        if isinstance(value, Unreadable):
            raise WeightsmithError(f"{checkpoint.path}: {name!r} {value.reason}")


def _is_zero_partition(top: Mapping[str, Any], entries: Mapping[str, Any]) -> bool:
    """Whether this is one rank's file of a DeepSpeed ZeRO checkpoint, or was saved from such a model."""
    tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    empty = [name for name, tensor in tensors.items() if tensor.shape == (0,)]
    if "ds_version" in top or "ds_config" in top or "param_shapes" in top:
        declared = {name for group in children(top.get("param_shapes")).values() for name in children(group)}
        if not tensors or any(name in declared or name.endswith("weight") for name in empty):
            return True
    # Other code may have saved a ZeRO-3 model without gathering its parameters.
    placeholders = sum(name.endswith((".weight", ".bias")) for name in empty)
    return placeholders > 1 and 2 * placeholders >= sum(name.endswith(".weight") for name in tensors)


def _unapplied_mask_findings(checkpoint: Checkpoint, place: str, weights: Weights) -> list[Finding]:
    masks = mask_place(checkpoint, place, weights)
    if not masks:
        return []
    message = (
        f"The checkpoint has masks at {masks!r}, and they are not applied. "
        f"To apply them, set `source.mask.key: {masks}`."
    )
    return [Finding("masks-not-applied", message)]


def _unused_ema_findings(checkpoint: Checkpoint, place: str, weights: Weights) -> list[Finding]:
    if _is_ema_place(place):
        return []
    for group in _groups_shaped_like(checkpoint, place, weights):
        if _is_ema_place(group.place) and not _has_names(group):
            message = (
                f"These are not the averaged (EMA) weights. Those are at {group.place!r}, as a list without "
                "names: to ship them, copy them into the model and save its state dict."
            )
            return [Finding("ema-not-used", message)]
    return []


def _groups_shaped_like(
    checkpoint: Checkpoint, place: str | None, weights: Weights
) -> list[WeightsCandidate]:
    """The groups of tensors, outside `place` if it is given, whose shapes all occur among the weights."""
    try:
        groups = tensor_groups(checkpoint.tree, [place] if place else [])
    except Malformed:
        # The search failed, but the recipe names the weights itself, so that is no error.
        return []
    shapes = {tensor.shape for tensor in weights.values()}
    return [group for group in groups if group.place != place and _has_only_shapes(group, shapes)]


def _has_only_shapes(group: WeightsCandidate, shapes: set[tuple[int, ...]]) -> bool:
    """Scalars alone don't count as a match."""
    group_shapes = group.shapes
    return any(group_shapes) and group_shapes <= shapes


def _has_names(group: WeightsCandidate) -> bool:
    """False for a list, whose tensors are known only by their positions."""
    return not all(name.isdecimal() for name in group.tensors)


def is_mask_place(place: str) -> bool:
    """Whether a key on the path is a customary one for masks, and doesn't only have the word in it."""
    return any(role_of(key, None) == "mask" for key in place.split("/"))


def _is_ema_place(place: str) -> bool:
    return any(role_of(key, None) == "ema" for key in place.split("/"))


def _stray_tensor_findings(checkpoint: Checkpoint, weights: Mapping[str, Tensor]) -> list[Finding]:
    if len(weights) > _MOST_STRAY_TENSORS:
        return []
    if any("." in name or name.endswith(("weight", "bias")) for name in weights):
        return []
    if sum(tensor.nbytes for tensor in weights.values()) > _MOST_STRAY_BYTES:
        return []
    if not _has_plain_values(checkpoint.tree, at_least=_VALUES_PER_TENSOR * len(weights)):
        return []
    message = (
        f"The file is mostly configuration, with {counted(len(weights), 'stray tensor')}: "
        f"{listing(weights, 3)}. These are probably not a model's weights, which may be in another file."
    )
    return [Finding("stray-tensors", message)]


def _has_plain_values(tree: Any, at_least: int) -> bool:
    """Whether the tree has that many leaves that are not tensors, outside the optimizer's state."""
    count = 0
    todo = [tree]
    seen: set[int] = set()
    while todo and count < at_least:
        node = todo.pop()
        if not isinstance(node, (Tensor, *BRANCHES)):
            count += 1
        elif id(node) not in seen:
            seen.add(id(node))
            todo += (value for key, value in children(node).items() if role_of(key, value) != "optimizer")
    return count >= at_least


def _empty_tensor_findings(weights: Mapping[str, Tensor]) -> list[Finding]:
    empty = [
        name
        for name, tensor in weights.items()
        if tensor.shape == (0,) and tensor.dtype.is_floating and _PARAMETER.search(name.rpartition(".")[2])
    ]
    if not empty:
        return []
    message = (
        f"The weights have {counted(len(empty), 'empty tensor')}: {listing(empty, 3)}. "
        "DeepSpeed ZeRO-3 leaves such placeholders for what it didn't gather. "
        "Run its zero_to_fp32.py on the checkpoint's folder, and use the file that it writes. "
        f"If the model doesn't need them, set `drop: [{', '.join(empty[:20])}]`."
    )
    return [Finding("empty-tensors", message)]


def _averaged_model_findings(weights: Mapping[str, Tensor]) -> list[Finding]:
    prefix = averaged_model_prefix(weights)
    if prefix is None:
        return []
    message = (
        f"This is the state of torch's AveragedModel (EMA or SWA): its names start with {prefix!r}, "
        "beside the counter n_averaged. To get what the model itself loads, "
        f"set source.strip_prefix to {prefix!r}."
    )
    return [Finding("averaged-model", message)]


def _raw_and_ema_findings(weights: Mapping[str, Tensor]) -> list[Finding]:
    for ema_prefix in _ema_prefixes(weights):
        raw_prefix = _raw_prefix(weights, ema_prefix)
        if raw_prefix is None:
            continue
        keep_raw = repr(raw_prefix) if raw_prefix else f"drop '{ema_prefix}*'"
        message = (
            "The state dict holds the model twice, raw and averaged (EMA). "
            f"Set source.strip_prefix to {ema_prefix!r} for the EMA weights, or {keep_raw} for the raw ones."
        )
        return [Finding("raw-and-ema", message)]
    return []


def _ema_prefixes(weights: Mapping[str, Tensor]) -> list[str]:
    """The prefixes under which an average of the model may be, such as `model_ema.module.`, longest first."""
    prefixes: dict[str, None] = {}
    for name in filter(may_be_ema, weights):
        modules = name.split(".")[:-1]
        ema_levels = [level for level, module in enumerate(modules[:3]) if is_ema(module)]
        if not ema_levels:
            continue
        end = ema_levels[-1] + 1
        if end < len(modules) and modules[end] in ("module", "model"):
            end += 1
        prefixes[".".join(modules[:end]) + "."] = None
    return sorted(prefixes, key=len, reverse=True)[:_MOST_EMA_PREFIXES]


def _raw_prefix(weights: Mapping[str, Tensor], ema_prefix: str) -> str | None:
    """Another prefix, possibly empty, under which the names and shapes below `ema_prefix` occur again."""
    # Scalars are left out, because an average has counters of its own.
    ema_shapes = {
        name.removeprefix(ema_prefix): tensor.shape
        for name, tensor in weights.items()
        if name.startswith(ema_prefix) and tensor.shape
    }
    first_name = next(iter(ema_shapes), None)
    if not first_name:
        return None
    for name in weights:
        if not f".{name}".endswith(f".{first_name}"):
            continue
        prefix = name.removesuffix(first_name)
        if not prefix.startswith(ema_prefix) and _has_shapes_under(weights, prefix, ema_shapes):
            return prefix
    return None


def _has_shapes_under(weights: Mapping[str, Tensor], prefix: str, shapes: dict[str, tuple[int, ...]]) -> bool:
    for name, shape in shapes.items():
        tensor = weights.get(prefix + name)
        if tensor is None or tensor.shape != shape:
            return False
    return True
