"""What is peculiar to the checkpoints of some frameworks: files to refuse, and things worth saying."""

from collections.abc import Mapping
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.inert import Unreadable
from weightsmith.checkpoints.tree import children, is_module
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.tensor import Tensor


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
    tensors = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    empty = [name for name, tensor in tensors.items() if tensor.shape == (0,)]
    if "ds_version" in top or "ds_config" in top or "param_shapes" in top:
        declared = {name for group in children(top.get("param_shapes")).values() for name in children(group)}
        if not tensors or any(name in declared or name.endswith("weight") for name in empty):
            return True
    # Saved from a ZeRO-3 model by other code, without gathering.
    placeholders = sum(name.endswith((".weight", ".bias")) for name in empty)
    return placeholders > 1 and 2 * placeholders >= sum(name.endswith(".weight") for name in tensors)


def swapped_ema(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """Who has put the average under `state_dict`, and where the raw weights went."""
    top = children(checkpoint.tree)
    if "state_dict" in top and "ema_state_dict" in top and ("meta" in top or "message_hub" in top):
        return "mmengine's EMA hook", "ema_state_dict"
    if all(key in top for key in ("state_dict", "current_model_state", "averaging_state")):
        return "Lightning's WeightAveraging", "current_model_state"
    return None


def framework_notes(checkpoint: Checkpoint, node: Any) -> list[str]:
    """What someone should know who takes the weights from `node`."""
    top = children(checkpoint.tree)
    notes = []
    if is_module(node):
        notes.append(
            f"The weights come from a whole pickled module ({node.kind}), and are written as a state dict. "
            "A loader that wants the module back, as YOLOv5's and YOLOv8's do, can't read that: "
            "build the model and call load_state_dict."
        )
    if swap := swapped_ema(checkpoint):
        notes.append(
            f"{swap[0]} swaps the two when it saves: "
            f"state_dict holds the EMA weights, and {swap[1]} the raw ones."
        )
    if all(key in top for key in ("weight", "config", "sr", "f0")):
        keys = ", ".join(key for key in ("config", "sr", "f0", "version") if key in top)
        notes.append(
            f"RVC's loader needs more than the weights: envelope: {{weights: weight, copy: [{keys}]}}"
        )
    return notes
