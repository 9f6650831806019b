"""Making the recipe's model, and noticing when its constructor reports newly initialised weights."""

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

# How transformers and diffusers report weights that no checkpoint supplied.
_NEW_WEIGHTS = re.compile(r".*(newly initiali[sz]ed|\|\s*(MISSING|MISMATCH)\b).*")
# How timm, mmengine and a printed result of `load_state_dict` do.
_MISSING_KEYS = re.compile(r"missing[ _]key(?:(?!unexpected).)*", re.IGNORECASE)
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")


def construct(kind: ModelKind[Any]) -> tuple[torch.nn.Module, str]:
    """A new model, and a list of the weights that its constructor reports as newly initialised, if any."""
    spec = kind.spec
    with seeded(spec.seed), _recording_output() as output:
        module = kind.build() if kind.makes_model else ModelKind.build(kind)
    maker = spec.model["_target_"] if spec.model else f"kind {spec.kind_name}"
    if not isinstance(module, torch.nn.Module):
        raise WeightsmithError(f"model: {maker} returned a {type(module).__name__}, not a torch.nn.Module")
    if on_meta := [name for name, parameter in module.named_parameters() if parameter.is_meta]:
        raise WeightsmithError(
            f"model: {maker} leaves {listing(on_meta, 3)} on the meta device, where no "
            "weights can be loaded. Make the model on the CPU."
        )
    return module, _reported_new_weights("".join(output), list(module.state_dict(keep_vars=True)))


def _reported_new_weights(output: str, model_names: list[str]) -> str:
    """The model's tensors that `output` calls new. Its text is not quoted, since it may hold a local path."""
    output = _COLOUR_CODE.sub("", output)
    reports = [match[0] for match in _NEW_WEIGHTS.finditer(output)]
    report_text = " ".join([*reports, *_MISSING_KEYS.findall(output)])
    words = set(re.findall(r"[\w.]+", report_text))
    if named := [name for name in model_names if name in words]:
        return listing(named, 4)
    if reports:
        return "some weights"
    return ""


class _RecordingStream:
    """Passes text on to a stream, and also appends it to `output`."""

    def __init__(self, stream: Any, output: list[str]) -> None:
        self._stream = stream
        self._output = output

    def write(self, text: str) -> Any:
        self._output.append(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def _recording_output() -> Iterator[list[str]]:
    """Collect what is printed, logged or warned in the block. It still goes where it would have gone."""
    output: list[str] = []
    make_record = logging.getLogRecordFactory()
    show_warning = warnings.showwarning

    # Libraries' loggers don't pass their records up, so a handler would miss them.
    def on_log(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        output.append(f"{record.msg} {record.args or ''}\n")
        return record

    def on_warning(message: Any, *arguments: Any, **keywords: Any) -> None:
        output.append(f"{message}\n")
        show_warning(message, *arguments, **keywords)

    logging.setLogRecordFactory(on_log)
    warnings.showwarning = on_warning
    try:
        with redirect_stdout(_RecordingStream(sys.stdout, output)):
            yield output
    finally:
        logging.setLogRecordFactory(make_record)
        warnings.showwarning = show_warning
