"""From what a runtime's `load` gives to the runner that the checks want."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from weightsmith.errors import CheckError, RunError, WeightsmithError
from weightsmith.formats.runtime.export import brief
from weightsmith.models.inputs import Tensors
from weightsmith.models.runner import ModelRunner, Runner
from weightsmith.models.seeding import seeded


@contextmanager
def running(
    model: ModelRunner, load: Callable[[], AbstractContextManager[Callable[[Tensors], Any]]]
) -> Iterator[Runner]:
    names = list(model.reference(model.example()))
    model.session.release()
    with ExitStack() as stack:
        try:
            loaded = stack.enter_context(load())
        except (WeightsmithError, MemoryError):
            raise
        except Exception as error:
            raise CheckError(f"its runtime can't load it: {brief(error)}") from error

        def run(inputs: Tensors) -> Tensors:
            # Some runtimes misread strided memory, and some write to their inputs.
            given = {
                n: inputs[n].detach().clone(memory_format=torch.contiguous_format) for n in model.tensors
            }
            try:
                # A runtime that draws with torch then gets the noise that the source model got.
                with seeded(model.seed), torch.no_grad():
                    return _named(loaded(given), names)
            except (WeightsmithError, MemoryError):
                raise
            except Exception as error:
                raise RunError(brief(error)) from error

        yield run


def _named(result: Any, names: list[str]) -> Tensors:
    if isinstance(result, Mapping):
        result = [result[name] for name in names] if set(names) == set(result) else list(result.values())
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    if len(outputs) != len(names):
        raise RunError(f"it gives {len(outputs)} outputs, and the source model {len(names)}")
    # Copies, since a runtime may use the same memory for its next answer.
    return {
        name: each.detach().clone() if isinstance(each, torch.Tensor) else torch.from_numpy(np.array(each))
        for name, each in zip(names, outputs, strict=True)
    }
