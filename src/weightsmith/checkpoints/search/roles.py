"""What an entry of a training checkpoint is for, by its name and its form."""

import re
from typing import Any, Literal

from weightsmith.checkpoints.inert import Inert
from weightsmith.tensors.tensor import Tensor

Role = Literal["weights", "ema", "mask", "optimizer", "other"]


def _word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{words})(?![a-z])", re.IGNORECASE)


_EMA = re.compile(r"(?<![a-zA-Z])(?:ema|swa)(?![a-z])|(?<![A-Z])(?:EMA|Ema|SWA)(?![a-z])|^averaged?_model")
_MASK = re.compile(r"(?:(?:prun(?:e|ing)|weights?|sparsity|current|model)_)?masks?(?:_dict|_state_dict)?")
_OPTIMIZER = _word("optimi[sz]ers?|optims?")
_BOOKKEEPING = re.compile(
    r"(?:\w*_)?(?:schedulers?|scaler|rng|random_states?|criterion|loss(?:es)?|metrics|history)"
    r"(?:_states?|_state_dict)?|loops|callbacks|(?:datamodule_)?hyper_parameters|hparams|args|cfg|config|meta"
    r"|message_hub|amp|train_(?:args|results)"
)


def role_of(key: str, value: Any) -> Role:
    """`weights` stands for anything that may be or hold them."""
    if is_optimizer(value) or (_OPTIMIZER.search(key) and not _is_layer(value)):
        return "optimizer"
    if is_ema(key):
        return "ema"
    if _MASK.fullmatch(key.lower()):
        return "mask"
    return "other" if _BOOKKEEPING.fullmatch(key.lower()) else "weights"


def is_ema(key: str) -> bool:
    return bool(_EMA.search(key))


def may_be_ema(name: str) -> bool:
    """A quick test that every dotted name passes if one of its parts is an EMA's."""
    lower = name.lower()
    return "ema" in lower or "swa" in lower or "average" in lower


def _is_layer(value: Any) -> bool:
    """A part of the model can have a name like `optim_head`. It still holds a `weight` of its own."""
    return isinstance(value, dict) and isinstance(value.get("weight"), Tensor)


def is_optimizer(value: Any) -> bool:
    """An optimizer's state dict, or a whole pickled optimizer."""
    entries = value.attributes if isinstance(value, Inert) else value
    return isinstance(entries, dict) and "param_groups" in entries and "state" in entries
