"""An artifact, or the source model, as something to time: one call of each graph at its example size."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from weightsmith.bench.clock import Call
from weightsmith.formats.base import Details, Format
from weightsmith.formats.graphs import parts
from weightsmith.formats.materials import Materials
from weightsmith.models.inputs import Tensors
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import user_code


def models_of(materials: Materials) -> list[ModelRunner]:
    return [materials.of_graph(name).model() for name in materials.job.spec.by_graph()]


def source_call(materials: Materials) -> Call:
    return _in_sequence([_module_call(model) for model in models_of(materials)])


@contextmanager
def artifact_call(format_: Format[Any], materials: Materials, path: Path, details: Details) -> Iterator[Call]:
    with ExitStack() as stack:
        calls = []
        for part in parts(format_, materials, path):
            model = part.materials.model()
            inputs = model.example().inputs
            run = stack.enter_context(part.format.timed(part.materials, part.path, part.details(details)))
            if run == model.run:
                # A model holds the file's weights now, and it serves every graph.
                calls = [source_call(materials)]
                break
            calls.append(_timed(run, inputs))
        yield _in_sequence(calls)


def _module_call(model: ModelRunner) -> Call:
    """Without the seeding and copying that checks put around a call."""
    call = _timed(lambda inputs: model.call(*inputs.values()), model.example().inputs)

    def restored() -> float:
        with model.session.restoring(), user_code("running the model"):
            return call()

    return restored


def _timed(run: Callable[[Tensors], Any], inputs: Tensors) -> Call:
    def call() -> float:
        # Some models and runtimes write to their inputs.
        given = {name: each.clone(memory_format=torch.contiguous_format) for name, each in inputs.items()}
        with torch.no_grad():
            start = time.perf_counter()
            run(given)
            return time.perf_counter() - start

    return call


def _in_sequence(calls: list[Call]) -> Call:
    return lambda: sum(call() for call in calls)
