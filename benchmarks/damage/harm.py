"""What harm is, and whether an artifact meets its own gate. It uses nothing of Weightsmith.

An artifact is harmful if its consumer can't run it, or if more than 5% of the task's answers differ from the
source model's, on inputs that the checks never saw. It is beyond its gate if, on the same inputs, it misses
the `tolerance` or `top1` of its recipe.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnxruntime
import torch
from onnx.reference import ReferenceEvaluator
from safetensors.torch import load_file

LIMIT = 0.05


def torch_runner(module):
    """Calls a module, or the submodule that `graph` names, on arrays."""

    def run(*inputs, graph=""):
        callee = getattr(module, graph) if graph else module
        with torch.no_grad():
            result = callee(*map(torch.from_numpy, inputs))
        if isinstance(result, torch.Tensor):
            result = [result]
        elif isinstance(result, dict):
            result = result.values()
        return [tensor.float().numpy() for tensor in result]

    return run


def _onnx_runner(path, in_half):
    if in_half:
        # On a CPU onnxruntime computes most float16 nodes in float32, where nothing overflows.
        session = ReferenceEvaluator(str(path))
        names = session.input_names
    else:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        onnxruntime.set_seed(0)
        session = onnxruntime.InferenceSession(path, options)
        names = [port.name for port in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def load(path, construct, in_half=False):
    """Opens an artifact as its consumer would. With `in_half`, an ONNX file computes in its own dtypes."""
    if (path / "config.json").exists():
        from transformers import AutoModelForSequenceClassification

        # This loader computes in the folder's dtype, whereas a bare state dict goes into a float32 model.
        return torch_runner(AutoModelForSequenceClassification.from_pretrained(path))
    if path.is_dir():
        files = [file for file in path.iterdir() if file.suffix in (".onnx", ".torchscript")]
        graphs = {file.stem: load(file, construct, in_half) for file in files}
        return lambda *inputs, graph: graphs[graph](*inputs)
    if path.suffix == ".onnx":
        return _onnx_runner(path, in_half)
    if path.suffix == ".torchscript":
        return torch_runner(torch.jit.load(path))
    module = construct()
    module.load_state_dict(load_file(path), strict=False)
    return torch_runner(module.eval())


def relative_error(expected, found):
    """The relative L2 error of all the arrays together."""
    difference = norm = 0.0
    for a, b in zip(expected, found, strict=True):
        if a.shape != b.shape:
            return math.inf
        difference += np.square(a.astype(np.float64) - b).sum()
        norm += np.square(a.astype(np.float64)).sum()
    return math.sqrt(difference / (norm or 1))


@dataclass(frozen=True)
class Task:
    """What a consumer does with a model."""

    # Takes a function that runs the model, and the held-out inputs. Gives the outputs.
    outputs: Callable
    # Takes the source's outputs and the artifact's. Says for each answer whether it differs.
    differ: Callable
    # Takes the same, and gives the error that a `tolerance` bounds.
    error: Callable = relative_error


@dataclass(frozen=True)
class Harm:
    """The share of answers that differ, and the error of the outputs."""

    changed: float
    error: float

    def is_beyond(self, gate):
        # Only tasks whose answers are classes have `top1`, so the answers that differ are its disagreements.
        if "top1" in gate and 1 - self.changed < gate["top1"]:
            return True
        return "tolerance" in gate and self.error > gate["tolerance"]


def judge(subject, path, expected, in_half=False):
    """The harm that the artifact at `path` does, where `expected` are the source model's outputs."""
    task = subject.task
    try:
        with np.errstate(all="ignore"):
            found = task.outputs(load(path, subject.construct, in_half), subject.others)
            changed, error = float(np.mean(task.differ(expected, found))), task.error(expected, found)
    except Exception:
        # Whatever stops the consumer costs it every answer.
        return Harm(1.0, math.inf)
    return Harm(changed, math.inf if math.isnan(error) else float(error))


def _each_batch(run, batches):
    return [run(batch)[0] for batch in batches]


def _classes_differ(expected, found, axis=1):
    """NaN is no answer, though argmax finds a class in it."""
    wrong = []
    for a, b in zip(expected, found, strict=True):
        differs = (a.argmax(axis) != b.argmax(axis)) | np.isnan(b).any(axis)
        wrong.append(differs.ravel())
    return np.concatenate(wrong)


def _tags_differ(expected, found):
    return _classes_differ(expected, found, axis=-1)


def _embeddings_differ(expected, found):
    """An embedding must still find its own entry in the source model's index, at a cosine of 0.98."""
    a, b = np.concatenate(expected), np.concatenate(found)
    return ~((a * b).sum(1) / np.linalg.norm(b, axis=1) >= 0.98)


def _quantities_differ(expected, found):
    """An answer is wrong if any quantity is off by a fifth of that quantity's standard deviation."""
    a, b = np.concatenate(expected), np.concatenate(found)
    return ~(abs(a - b) <= 0.2 * a.std(0)).all(1)


def _detections(run, batches):
    return [run(image[None])[0] for image in batches[0]]


def _matches(a, b):
    """For each two boxes, whether they overlap by half of their union."""
    sides = np.minimum(a[:, None, 2:4], b[:, 2:4]) - np.maximum(a[:, None, :2], b[:, :2])
    common = sides.clip(0).prod(-1)
    union = (a[:, 2:4] - a[:, :2]).prod(-1)[:, None] + (b[:, 2:4] - b[:, :2]).prod(-1) - common
    return common / union >= 0.5


def _boxes_differ(expected, found):
    """A box is missed or invented if it matches no box of the other side."""
    wrong = []
    for a, b in zip(expected, found, strict=True):
        matches = _matches(a, b)
        wrong += [*~matches.any(0), *~matches.any(1)]
    return wrong


def _rows_error(expected, found):
    """The share of rows without a match, or the relative error of the matched ones if that is larger."""
    expected_rows, found_rows = [], []
    for a, b in zip(expected, found, strict=True):
        in_a, in_b = _matches(a, b).nonzero()
        expected_rows.append(a[in_a])
        found_rows.append(b[in_b])
    return max(np.mean(_boxes_differ(expected, found)), relative_error(expected_rows, found_rows))


def _next_tokens(run, batches):
    past, steps = np.zeros((len(batches[0]), 0, 16), np.float32), []
    for tokens in np.split(batches[0], range(3, batches[0].shape[1]), axis=1):
        logits, past = run(np.ascontiguousarray(tokens), past)
        steps.append(logits[:, -1])
    return steps


def _stream(run, frames):
    state, steps = np.zeros((len(frames[0]), 16), np.float32), []
    for frame in frames:
        output, state = run(frame, state)
        steps.append(output)
    return [np.concatenate(steps)]


def _draws(run, batches):
    """Each pixel's mean and spread. A consumer can't give both sides the same noise, so these stand in."""
    draws = run(np.repeat(batches[0], 256, axis=0))[0].reshape(len(batches[0]), 256, -1)
    return draws.mean(1), draws.std(1)


def _draws_differ(expected, found):
    """The mean picture is off by a twentieth of the grey scale, or the variety by a quarter."""
    near = np.sqrt(np.mean((expected[0] - found[0]) ** 2, axis=1)) < 0.05
    return ~(near & (abs(found[1].mean(1) / expected[1].mean(1) - 1) < 0.25))


def _chain(run, batches):
    """One side's own encoder feeds its decoder."""
    return [run(run(batch, graph="encoder")[0], graph="decoder")[0] for batch in batches]


CLASSES = Task(_each_batch, _classes_differ)
TAGS = Task(_each_batch, _tags_differ)
EMBEDDINGS = Task(_each_batch, _embeddings_differ)
FORECASTS = Task(_each_batch, _quantities_differ)
BOXES = Task(_detections, _boxes_differ, _rows_error)
NEXT_TOKENS = Task(_next_tokens, _classes_differ)
DECISIONS = Task(_stream, _classes_differ)
SIGNALS = Task(_stream, _quantities_differ)
DRAWS = Task(_draws, _draws_differ)
TRANSCRIPTS = Task(_chain, _tags_differ)


def transcripts_of_unlinked_graphs(source):
    """Harm is still judged end to end. But the recipe's tolerance is a promise about each graph alone."""

    def outputs(run, batches):
        hidden = [torch_runner(source)(batch, graph="encoder")[0] for batch in batches]
        return {
            "chain": _chain(run, batches),
            "encoder": [run(batch, graph="encoder")[0] for batch in batches],
            "decoder": [run(batch, graph="decoder")[0] for batch in hidden],
        }

    def differ(expected, found):
        return _tags_differ(expected["chain"], found["chain"])

    def error(expected, found):
        return np.max([relative_error(expected[graph], found[graph]) for graph in ("encoder", "decoder")])

    return Task(outputs, differ, error)
