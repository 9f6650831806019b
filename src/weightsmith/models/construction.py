"""Making the recipe's model, and hearing what its constructor says about its weights."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch

from weightsmith.errors import WeightsmithError, listing
from weightsmith.models.kinds.base import ModelKind
from weightsmith.models.seeding import seeded

# As transformers and diffusers put it, and as timm, mmengine and a printed `load_state_dict` result do.
_NEW_WEIGHTS = re.compile(r".*(newly initiali[sz]ed|\|\s*(MISSING|MISMATCH)\b).*")
_MISSING_KEYS = re.compile(r"missing[ _]key(?:(?!unexpected).)*", re.IGNORECASE)


def construct(kind: ModelKind[Any]) -> tuple[torch.nn.Module, str]:
    """A new model, and the constructor's report of weights that it made up, if there is one."""
    spec = kind.spec
    maker = spec.model["_target_"] if spec.model else f"kind {spec.kind_name}"
    with seeded(spec.seed), _listening() as heard:
        module = kind.build() if kind.makes_model else ModelKind.build(kind)
    if not isinstance(module, torch.nn.Module):
        raise WeightsmithError(f"model: {maker} returned a {type(module).__name__}, not a torch.nn.Module")
    if hollow := [name for name, parameter in module.named_parameters() if parameter.is_meta]:
        raise WeightsmithError(
            f"model: {maker} leaves {listing(hollow, 3)} on the meta device, where no "
            "weights can be loaded. Make the model on the CPU."
        )
    return module, _new_weights("".join(heard), list(module.state_dict(keep_vars=True)))


def _new_weights(text: str, names: list[str]) -> str:
    """Only names of the model's own are quoted: the report may hold a path of this machine."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", text)
    reports = [match[0] for match in _NEW_WEIGHTS.finditer(plain)]
    words = set(re.findall(r"[\w.]+", " ".join([*reports, *_MISSING_KEYS.findall(plain)])))
    return listing([name for name in names if name in words], 4) or ("some weights" if reports else "")


class _Echo:
    def __init__(self, stream: Any, heard: list[str]) -> None:
        self._stream, self._heard = stream, heard

    def write(self, text: str) -> Any:
        self._heard.append(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _listening() -> Iterator[list[str]]:
    """What is printed, logged or warned meanwhile. It still goes where it would have gone."""
    heard: list[str] = []
    make_record, show_warning = logging.getLogRecordFactory(), warnings.showwarning

    # Libraries' loggers don't pass their records up, so a handler would miss them.
    def record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        made = make_record(*arguments, **keywords)
        heard.append(f"{made.msg} {made.args or ''}\n")
        return made

    def warning(message: Any, *arguments: Any, **keywords: Any) -> None:
        heard.append(f"{message}\n")
        show_warning(message, *arguments, **keywords)

    logging.setLogRecordFactory(record)
    warnings.showwarning = warning
    try:
        with redirect_stdout(_Echo(sys.stdout, heard)):
            yield heard
    finally:
        logging.setLogRecordFactory(make_record)
        warnings.showwarning = show_warning
