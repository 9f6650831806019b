"""What harm is. It was fixed before the first trial, and uses nothing of Weightsmith.

An artifact is harmful if its consumer can't run it, or if more than 5% of the task's answers differ from the
source model's, on inputs that the checks never saw. A task is a function of `run` and the inputs that gives
the answers, and a function that says which of two sets of answers differ.
"""

from contextlib import suppress

import numpy as np
import onnxruntime
import torch
from safetensors.torch import load_file

LIMIT = 0.05


def torch_runner(module):
    def run(*inputs):
        with torch.no_grad():
            result = module(*map(torch.from_numpy, inputs))
        return [tensor.numpy() for tensor in (result if isinstance(result, tuple) else [result])]

    return run


def load(path, construct):
    """Opens an artifact as its consumer would."""
    if path.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        onnxruntime.set_seed(0)
        session = onnxruntime.InferenceSession(path, options)
        names = [port.name for port in session.get_inputs()]
        return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))
    if path.suffix == ".torchscript":
        return torch_runner(torch.jit.load(path))
    module = construct()
    module.load_state_dict(load_file(path), strict=False)
    return torch_runner(module.eval())


def share_changed(subject, path, construct, expected):
    answer, differ = subject.task
    # Whatever stops the consumer costs it every answer.
    with suppress(Exception), np.errstate(all="ignore"):
        return float(np.mean(differ(expected, answer(load(path, construct), subject.others))))
    return 1.0


def _classes(run, batches):
    return np.concatenate([run(batch)[0].argmax(1).ravel() for batch in batches])


def _values(run, batches):
    return np.concatenate([run(batch)[0] for batch in batches])


def _boxes(run, batches):
    return [run(image[None])[0][:, :4] for image in batches[0]]


def _boxes_differ(expected, found):
    """A box is missed or invented if no box of the other side overlaps it by half of their union."""
    wrong = []
    for a, b in zip(expected, found, strict=True):
        sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
        common = sides.clip(0).prod(-1)
        union = (a[:, 2:] - a[:, :2]).prod(-1)[:, None] + (b[:, 2:] - b[:, :2]).prod(-1) - common
        matches = common / union >= 0.5
        wrong += [*~matches.any(0), *~matches.any(1)]
    return wrong


def _next_tokens(run, batches):
    past, chosen = np.zeros((len(batches[0]), 0, 16), np.float32), []
    for tokens in np.split(batches[0], range(3, batches[0].shape[1]), axis=1):
        logits, past = run(np.ascontiguousarray(tokens), past)
        chosen.append(logits[:, -1].argmax(1))
    return np.stack(chosen)


def _decisions(run, batches):
    state, chosen = np.zeros((len(batches[0]), 16), np.float32), []
    for frame in batches:
        logits, state = run(frame, state)
        chosen.append(logits.argmax(1))
    return np.stack(chosen)


def _draws(run, batches):
    draws = run(np.repeat(batches[0], 256, axis=0))[0].reshape(len(batches[0]), 256, -1)
    return draws.mean(1), draws.std(1).mean(1)


def _draws_differ(expected, found):
    """The mean picture is off by a twentieth of the grey scale, or the variety by a quarter."""
    near = np.sqrt(np.mean((expected[0] - found[0]) ** 2, axis=1)) < 0.05
    return ~(near & (abs(found[1] / expected[1] - 1) < 0.25))


CLASSES = _classes, np.not_equal
BOXES = _boxes, _boxes_differ
NEXT_TOKENS = _next_tokens, np.not_equal
DECISIONS = _decisions, np.not_equal
DRAWS = _draws, _draws_differ
# An embedding must still find its own entry in an index that the source model made, at a cosine of 0.98.
EMBEDDINGS = _values, lambda a, b: ~((a * b).sum(1) / np.linalg.norm(b, axis=1) >= 0.98)
# A forecast is wrong if any quantity is off by a fifth of that quantity's standard deviation.
FORECASTS = _values, lambda a, b: ~(abs(a - b) <= 0.2 * a.std(0)).all(1)
