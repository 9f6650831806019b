"""What an entry of a training checkpoint is for, by its name and its form."""

import re
from typing import Any, Literal

from weightsmith.checkpoints.tree import Inert
from weightsmith.tensors.tensor import Tensor

Role = Literal["weights", "ema", "mask", "optimizer", "other"]


_EMA = re.compile(r"(?<![a-zA-Z])(?:ema|swa)(?![a-z])|(?<![A-Z])(?:EMA|Ema|SWA)(?![a-z])|^averaged?_model")
_MASK = re.compile(r"(?:(?:prun(?:e|ing)|weights?|sparsity|current|model)_)?masks?(?:_dict|_state_dict)?")
_OPTIMIZER = re.compile(r"(?<![a-z])(?:optimi[sz]ers?|optims?)(?![a-z])", re.IGNORECASE)
_BOOKKEEPING = re.compile(
    r"(?:\w*_)?(?:schedulers?|scaler|rng|random_states?|criterion|loss(?:es)?|metrics|history)"
    r"(?:_states?|_state_dict)?|loops|callbacks|(?:datamodule_)?hyper_parameters|hparams|args|cfg|config|meta"
    r"|message_hub|amp|train_(?:args|results)"
)


def role_of(key: str, value: Any) -> Role:
    """Guess an entry's role. `weights` stands for anything that may be weights or hold them."""
    if is_optimizer(value) or (_OPTIMIZER.search(key) and not _is_layer(value)):
        return "optimizer"
    if is_ema(key):
        return "ema"
    if _MASK.fullmatch(key.lower()):
        return "mask"
    if _BOOKKEEPING.fullmatch(key.lower()):
        return "other"
    return "weights"


def role_within(parent_role: Role, key: str, value: Any) -> Role:
    """The role of a nested entry, which is its parent's unless its own key or form suggests another."""
    role = role_of(key, value)
    if role == "weights":
        return parent_role
    return role


def is_ema(key: str) -> bool:
    """Whether a key names averaged weights, as `ema`, `model_ema` and `swa_model` do."""
    return bool(_EMA.search(key))


def may_be_ema(name: str) -> bool:
    """A quick test that every dotted name passes if one of its parts is an EMA's."""
    lower = name.lower()
    return "ema" in lower or "swa" in lower or "average" in lower


def is_optimizer(value: Any) -> bool:
    """Whether this is an optimizer's state dict, or a whole pickled optimizer."""
    if isinstance(value, Inert):
        value = value.attributes
    return isinstance(value, dict) and "param_groups" in value and "state" in value


def _is_layer(value: Any) -> bool:
    """A part of the model can have a name like `optim_head`. It still holds a `weight` of its own."""
    return isinstance(value, dict) and isinstance(value.get("weight"), Tensor)
