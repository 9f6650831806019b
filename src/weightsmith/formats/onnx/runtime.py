"""Running ONNX files with onnxruntime."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch

from weightsmith.checks.random_ops import random_ops_of
from weightsmith.errors import RunError
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.failures import ToolFailure, tool_failure
from weightsmith.formats.onnx.graph import claim_names, name_of
from weightsmith.formats.onnx.random_ops import add_draw_inputs, draw_streams
from weightsmith.formats.onnx.rounding import round_like_float16
from weightsmith.formats.onnx.tied_weights import multiply_without_transposing
from weightsmith.formats.runtime.format import Loaded
from weightsmith.memory import avoid_fragmentation, trim_heap
from weightsmith.models.analysis.rng import record_draws
from weightsmith.models.inputs import Tensors
from weightsmith.models.ports import fits
from weightsmith.models.runner import ModelRunner
from weightsmith.storage.digests import digest_file

# The arrays that a session is run on, by the names of its inputs.
Feed = dict[str, Any]

_LOG_ERRORS_ONLY = 3
_CUDA = "CUDAExecutionProvider"


class Runtime:
    """Validates and runs one artifact's files.

    The export that has just been judged is usually the very file that the checks run. So a file with the same
    digests isn't validated twice, and its session can be kept.
    """

    def __init__(self, is_converted: bool = False) -> None:
        """`is_converted` says that the artifact is in float16 or quantized, which decides the advice."""
        self._is_converted = is_converted
        self._validated_digests: list[str] | None = None
        self._session: Any = None
        # The kept session's files, threads and device.
        self._session_key: tuple[list[str], int, str] | None = None

    def check_validity(self, path: Path) -> None:
        """Run onnx's checker, with strict inference of types and shapes."""
        digests = _digests(path)
        if digests == self._validated_digests:
            return
        try:
            if files.data_file(path).exists():
                # Given a path, the checker looks for the data file itself.
                onnx.checker.check_model(path, full_check=True)
            else:
                # It doesn't look for weights whose location is "#".
                onnx.checker.check_model(files.load_proto(path, location="#"), full_check=True)
        except Exception as error:
            raise self._advised(tool_failure("onnx's checker rejects it", error)) from error
        self._validated_digests = digests

    @contextmanager
    def open(self, path: Path, model: ModelRunner, keep_session: bool = False) -> Iterator[Loaded]:
        """A function that runs the file. With `keep_session`, the next block for the same bytes reuses it."""
        if random_ops_of(model).is_drawn:
            # The file must also run as it is, with its own random operators.
            _run(self._load(path, model.session.threads), list(model.example().inputs.values()))
            yield self._open_copy(path, model, is_rounded=False)
            return
        threads, device = model.session.threads, model.session.device
        if self._session is None or self._session_key != (_digests(path), threads, device):
            self.close()
            self._session = self._load(path, threads, device)
            if keep_session:
                self._session_key = _digests(path), threads, device
        try:
            yield lambda inputs: _run(self._session, list(inputs.values()))
        finally:
            if not keep_session:
                self.close()

    @contextmanager
    def open_rounded(self, path: Path, model: ModelRunner) -> Iterator[Loaded]:
        """A function that runs a float16 file as a GPU does, with each node's result rounded."""
        self.close()
        yield self._open_copy(path, model, is_rounded=True)

    def close(self) -> None:
        """Free the session, if one is kept."""
        self._session = None
        self._session_key = None
        trim_heap()

    def _load(self, path: Path, threads: int, device: str = "cpu") -> Any:
        try:
            return open_session(path, threads, device=device)
        except ToolFailure as failure:
            raise self._advised(failure) from failure

    def _advised(self, failure: ToolFailure) -> ToolFailure:
        """The failure with the remedy for a finished file, which choosing an exporter leaves out."""
        if self._is_converted:
            failure.advice = f"Name {repr(failure.module) if failure.module else 'the layer'} in keep_dtype."
        else:
            failure.advice = failure.remedy or "Try the other `exporter`, or a newer `opset`."
        return failure

    def _open_copy(self, path: Path, model: ModelRunner, is_rounded: bool) -> Loaded:
        """A function that runs a copy of the file, on the random numbers that the model draws, if any."""
        edited = files.load_copy(path)
        dtypes = files.infer_dtypes(path)
        output_names = [name_of(value) for value in edited.graph.outputs]
        is_drawn = random_ops_of(model).is_drawn
        if is_drawn:
            add_draw_inputs(edited.graph, dtypes)
        if is_rounded:
            multiply_without_transposing(edited)
            round_like_float16(edited.graph, dtypes)
            # Messages name the outputs.
            claim_names(edited.graph, dict(zip(edited.graph.outputs, output_names, strict=False)))
        try:
            session = open_edited(edited, path.parent, model.session.threads, optimize=not is_rounded)
        except ToolFailure as failure:
            raise self._advised(failure) from failure

        def run(inputs: Tensors) -> list[torch.Tensor]:
            if not is_drawn:
                return _run(session, list(inputs.values()))
            *outputs, _numbers_read = _run(session, inputs_with_draws(model, inputs))
            return outputs

        return run


def open_session(path: Path | str, threads: int, optimize: bool = True, device: str = "cpu") -> Any:
    """An InferenceSession for a file. Raises CheckError if onnxruntime can't load it."""
    return _new_session(str(path), onnxruntime.SessionOptions(), threads, optimize, device)


def device_of_runtime(device: str) -> str:
    """Where onnxruntime runs a file that is meant for `device`. Only onnxruntime-gpu has a GPU's provider."""
    return device if _CUDA in onnxruntime.get_available_providers() else "cpu"


def open_edited(model: ir.Model, folder: Path, threads: int, optimize: bool = False) -> Any:
    """An InferenceSession for an edited copy of a file in `folder`, whose weights it reads from that file.

    The model must come from `files.load_copy`.
    """
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    # Run the nodes in the file's order, so that a value is freed as soon as it has been measured.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # Both would keep what a run has freed, such as an upcast or transposed embedding, and round it up.
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    if not optimize:
        # The weights are then read where they lie in the file, and never copied.
        options.add_session_config_entry("session.disable_prepacking", "1")
    return _new_session(ir.to_proto(model).SerializeToString(), options, threads, optimize)


def make_feed(session: Any, inputs: Iterable[torch.Tensor]) -> Feed:
    """The feed for tensors that are in the order of the session's inputs."""
    return {
        port.name: tensor.detach().contiguous().numpy()
        for port, tensor in zip(session.get_inputs(), inputs, strict=True)
    }


def run_by_name(session: Any, feed: Feed) -> dict[str, Any]:
    """All of the session's outputs, by their names."""
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def inputs_with_draws(model: ModelRunner, inputs: Tensors) -> list[torch.Tensor]:
    """The inputs of a graph after `add_draw_inputs`: these, and what the model draws for them."""
    draws = record_draws(model, inputs)[0]
    return [*inputs.values(), *draw_streams(draws)]


def loading_bytes(path: Path) -> int:
    """How much memory onnxruntime takes to load a file.

    It copies one weight at a time, but first rewrites all convolutions' kernels and folds all transposes.
    """
    total = 0
    largest = 0
    for value, tensor in files.initializers(files.load(path)):
        total += tensor.nbytes
        if any(node.op_type in ("Conv", "Transpose") for node in value.consumers()):
            total += tensor.nbytes
        largest = max(largest, tensor.nbytes)
    return total + largest


def _new_session(source: str | bytes, options: Any, threads: int, optimize: bool, device: str = "cpu") -> Any:
    providers: list[Any] = ["CPUExecutionProvider"]
    if device_of_runtime(device) != "cpu":
        providers.insert(0, (_CUDA, {"device_id": torch.device(device).index or 0, "use_tf32": 0}))
    options.intra_op_num_threads = threads
    options.log_severity_level = _LOG_ERRORS_ONLY
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without this, onnxruntime would choose the format by the file's suffix.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    try:
        with avoid_fragmentation():
            return onnxruntime.InferenceSession(source, options, providers=providers)
    except Exception as error:
        if isinstance(source, str):
            error.args = (str(error).replace(f" from {source}", ""),)
        raise tool_failure("onnxruntime can't load it", error) from error


def _digests(path: Path) -> list[str]:
    return [digest_file(file) for file in (path, files.data_file(path)) if file.exists()]


def _run(session: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The outputs in order. Raises RunError also if a tensor hasn't the shape that the file declares."""
    dims: dict[str, int] = {}
    for port, tensor in zip(session.get_inputs(), inputs, strict=True):
        if not fits(port.shape, tensor.shape, {}):
            raise RunError(f"its input '{port.name}' takes the shape {port.shape}, not {list(tensor.shape)}")
        for axis, size in zip(port.shape, tensor.shape, strict=True):
            if isinstance(axis, str):
                dims[axis] = size
    try:
        arrays = session.run(None, make_feed(session, inputs))
    except Exception as error:
        raise RunError(str(tool_failure("onnxruntime can't run it", error))) from error
    for port, array in zip(session.get_outputs(), arrays, strict=True):
        if port.shape and not fits(port.shape, array.shape, dims):
            raise RunError(f"its output '{port.name}' has the shape {list(array.shape)}, not {port.shape}")
    return [torch.from_numpy(np.asarray(array)) for array in arrays]
