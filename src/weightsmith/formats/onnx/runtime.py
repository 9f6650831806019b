"""Runs ONNX files with onnxruntime."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from weightsmith.checks.random_ops import noise_of
from weightsmith.errors import CheckError, RunError
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.random_ops import streams, take_noise_as_input
from weightsmith.formats.runtime.format import Loaded
from weightsmith.memory import leaving_no_holes, trim_heap
from weightsmith.models.draws import record_draws
from weightsmith.models.inputs import Tensors
from weightsmith.models.ports import fits
from weightsmith.models.runner import ModelRunner
from weightsmith.models.tensor_store import TensorStore
from weightsmith.models.torch_interop import from_torch
from weightsmith.storage.digests import digest_file
from weightsmith.tensors.digests import data_digest


def open_session(path: Path | str, threads: int, optimize: bool = True) -> Any:
    return _open(str(path), onnxruntime.SessionOptions(), threads, optimize)


def open_copy(model: onnx.ModelProto, folder: Path, threads: int, optimize: bool = False) -> Any:
    """A changed copy of a file in `folder`, whose data file it shares."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    # Run the nodes in the file's order, so that a value is freed as soon as it has been measured.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # Both would keep what a run has freed, such as a widened or transposed embedding, and round it up.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    if not optimize:
        # The weights are then read where they lie in the file, and never copied.
        options.add_session_config_entry("session.disable_prepacking", "1")
    return _open(model.SerializeToString(), options, threads, optimize)


def _open(source: str | bytes, options: Any, threads: int, optimize: bool) -> Any:
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without this, onnxruntime would choose the format by the file's suffix.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    try:
        with leaving_no_holes():
            return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        cause = _cause(error).replace(f" from {source}", "") if isinstance(source, str) else _cause(error)
        raise CheckError(f"onnxruntime can't load it: {cause}") from error


class Runtime:
    """Keeps the last file's session and answers: the export that `auto` has just judged is usually
    the very file that the checks run, on the same inputs."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._valid: list[str] | None = None
        self._digests: list[str] | None = None
        self._session: Any = None
        self._answers: TensorStore | None = None

    def check_validity(self, path: Path) -> None:
        """onnx's checker, with strict inference of types and shapes."""
        if (digests := _digests(path)) != self._valid:
            try:
                # It looks for a data file itself, and takes "#" for weights that it needn't see.
                whole = path if files.data_file(path).exists() else files.outline(path, "#")
                onnx.checker.check_model(whole, full_check=True)
            except Exception as error:
                raise CheckError(f"onnx's checker rejects it: {_cause(error)}") from error
            self._valid = digests

    @contextmanager
    def open(self, path: Path, model: ModelRunner, remember: bool = False) -> Iterator[Loaded]:
        """With `remember`, the session and its answers outlast the block."""
        if noise_of(model).is_drawn:
            yield self._with_the_models_noise(path, model)
            return
        if (digests := _digests(path)) != self._digests:
            self.close()
            self._session, self._digests = open_session(path, self._threads), digests
        if remember and self._answers is None:
            self._answers = TensorStore()

        def compute(inputs: Tensors) -> list[torch.Tensor]:
            self._session = self._session or open_session(path, self._threads)
            return _run(self._session, list(inputs.values()))

        def run(inputs: Tensors) -> list[torch.Tensor]:
            if self._answers is None:
                return compute(inputs)
            key = data_digest([from_torch(tensor) for tensor in inputs.values()])
            outputs = list(self._answers.pop(key).values()) if key in self._answers else compute(inputs)
            if remember:
                self._answers[key] = {str(place): each for place, each in enumerate(outputs)}
            return outputs

        try:
            yield run
        finally:
            if not remember:
                self.close()

    def _with_the_models_noise(self, path: Path, model: ModelRunner) -> Loaded:
        # The file must also run as it is, with its own noise.
        _run(open_session(path, self._threads), list(model.example().inputs.values()))
        copy = files.outline(path)
        take_noise_as_input(copy)
        session = open_copy(copy, path.parent, self._threads, optimize=True)
        return lambda inputs: _run(session, with_noise(model, inputs))[:-1]

    def unload(self) -> None:
        """Free the session. It is loaded again for an input that it has not answered."""
        self._session = None
        trim_heap()

    def close(self) -> None:
        self._digests = self._answers = None
        self.unload()


def with_noise(model: ModelRunner, inputs: Tensors) -> list[torch.Tensor]:
    """The inputs of a graph that takes its noise as input: these, and what the model draws for them."""
    return [*inputs.values(), *streams(record_draws(model, inputs)[0])]


def feed(session: Any, inputs: Sequence[torch.Tensor]) -> dict[str, Any]:
    return {
        port.name: tensor.detach().contiguous().numpy()
        for port, tensor in zip(session.get_inputs(), inputs, strict=True)
    }


def _digests(path: Path) -> list[str]:
    return [digest_file(file) for file in (path, files.data_file(path)) if file.exists()]


def _run(session: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    dims: dict[str, int] = {}
    for port, tensor in zip(session.get_inputs(), inputs, strict=True):
        if not fits(port.shape, tensor.shape, {}):
            raise RunError(f"its input '{port.name}' takes the shape {port.shape}, not {list(tensor.shape)}")
        dims |= {axis: n for axis, n in zip(port.shape, tensor.shape, strict=True) if isinstance(axis, str)}
    try:
        arrays = session.run(None, feed(session, inputs))
    except Exception as error:
        raise RunError(f"onnxruntime can't run it: {_cause(error)}") from error
    for port, array in zip(session.get_outputs(), arrays, strict=True):
        if port.shape and not fits(port.shape, array.shape, dims):
            raise RunError(f"its output '{port.name}' has the shape {list(array.shape)}, not {port.shape}")
    return [torch.from_numpy(np.asarray(array)) for array in arrays]


def _cause(error: Exception) -> str:
    """The message without its error code, and the C++ source line and signature that raised it."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error).strip())
    text = re.sub(r"\S+\.(?:cc|h):\d+ .*?(?:was false\. |\) )(?=[A-Z])", "", text)
    return " ".join(text.split())[:600]
