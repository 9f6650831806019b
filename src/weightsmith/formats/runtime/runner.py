"""Turns what a runtime's `load` gives into the runner that the checks call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from weightsmith.errors import CheckError, RunError, WeightsmithError
from weightsmith.formats.runtime.failures import brief
from weightsmith.models.inputs import Tensors
from weightsmith.models.runner import ModelRunner, Runner
from weightsmith.models.seeding import seeded
from weightsmith.toolchains.toolchain import ToolCrashError, ToolError
from weightsmith.toolchains.wording import as_sentence


@contextmanager
def running(
    model: ModelRunner, load: Callable[[], AbstractContextManager[Callable[[Tensors], Any]]], advice: str = ""
) -> Iterator[Runner]:
    """Load a file for the length of the block, as a function with the model's named inputs and outputs.

    A failure to load raises CheckError, and a failure to run raises RunError. `advice` follows the message,
    if it is a toolchain that has failed.
    """
    output_names = list(model.reference(model.example()))
    model.session.make_room()

    def describe(error: Exception) -> str:
        if isinstance(error, ToolError | ToolCrashError):
            return f"{as_sentence(str(error))} {advice}".strip()
        return brief(error)

    with ExitStack() as stack:

        def open_file() -> Callable[[Tensors], Any]:
            try:
                return stack.enter_context(load())
            except Exception as error:
                if _is_worded(error):
                    raise
                raise CheckError(f"its runtime can't load it: {describe(error)}") from error

        loaded: Callable[[Tensors], Any] | None = open_file()

        def run(inputs: Tensors) -> Tensors:
            nonlocal loaded
            if loaded is None:
                loaded = open_file()
            # Some runtimes misread strided memory, and some write to their inputs.
            copies = {
                name: inputs[name].detach().clone(memory_format=torch.contiguous_format)
                for name in model.tensors
            }
            try:
                # A runtime that uses torch's generator then gets the source model's random draws.
                with seeded(model.seed), torch.no_grad():
                    return _named_outputs(loaded(copies), output_names)
            except Exception as error:
                if _is_worded(error):
                    raise
                if isinstance(error, ToolCrashError):
                    # The crash counts against these inputs, and the next ones get a new process.
                    stack.close()
                    loaded = None
                raise RunError(describe(error)) from error

        yield run


def _is_worded(error: Exception) -> bool:
    """Whether the error has its message for the user already, and is no fault of the file's."""
    return isinstance(error, WeightsmithError | MemoryError) and not isinstance(error, ToolCrashError)


def _named_outputs(result: Any, names: list[str]) -> Tensors:
    outputs = _in_order(result, names)
    if len(outputs) != len(names):
        raise RunError(f"it gives {len(outputs)} outputs, and the source model {len(names)}")
    # Copies, since a runtime may use the same memory for its next result.
    return {name: _copy_as_tensor(output) for name, output in zip(names, outputs, strict=True)}


def _in_order(result: Any, names: list[str]) -> list[Any]:
    """A runtime's result as a list. A mapping is matched by name if it has exactly the model's names."""
    if isinstance(result, Mapping):
        if set(result) == set(names):
            return [result[name] for name in names]
        return list(result.values())
    if isinstance(result, list | tuple):
        return list(result)
    return [result]


def _copy_as_tensor(output: Any) -> torch.Tensor:
    if isinstance(output, torch.Tensor):
        return output.detach().clone()
    return torch.from_numpy(np.array(output))
