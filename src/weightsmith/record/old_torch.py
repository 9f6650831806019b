"""Three calls of older versions of torch that published export scripts still make.

Weightsmith needs a version of torch that has dropped them, so the script gets them back while it is recorded.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from weightsmith.models.value_flow import CallWatcher, TorchCall


@contextmanager
def old_calls() -> Iterator[None]:
    export = torch.onnx.export

    @functools.wraps(export)
    def export_with_dict(*args: Any, **options: Any) -> Any:
        # Only the older exporter takes a bare dict as the model's keyword arguments.
        if isinstance(args[1] if len(args) > 1 else options.get("args"), dict):
            options.setdefault("dynamo", False)
        return export(*args, **options)

    with (
        mock.patch.object(torch.onnx, "export", export_with_dict),
        mock.patch.object(torch.onnx, "_export", _export_and_run, create=True),
        _RealSpectra(),
    ):
        yield


def _export_and_run(model: torch.nn.Module, args: Any, f: Any, **options: Any) -> Any:
    """`torch.onnx._export`, which also returned the model's outputs."""
    torch.onnx.export(model, args, f, **options, dynamo=False)
    if isinstance(args, tuple):
        return model(*args)
    return model(args)


class _RealSpectra(CallWatcher):
    """Lets `istft` take real and imaginary parts along the last axis."""

    def handle(self, call: TorchCall) -> Any:
        if call.name == "istft" and call.args and not call.args[0].is_complex():
            spectrum, *rest = call.args
            return call.function(torch.view_as_complex(spectrum.contiguous()), *rest, **call.kwargs)
        return call.run()
