"""A command's `load`: the user's own function opens the artifact, and the usual checks run it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.formats.materials import Materials
from weightsmith.formats.runtime.format import Loaded
from weightsmith.models.binding import Binding
from weightsmith.models.inputs import Tensors
from weightsmith.models.targets import instantiate
from weightsmith.tracking.tracker import tracker


@contextmanager
def loaded(target: str | Mapping[str, Any], path: Path, materials: Materials) -> Iterator[Loaded]:
    """Call the user's `load` on the artifact, and yield a function that runs the result on named inputs."""
    spec = {"_target_": target} if isinstance(target, str) else dict(target)
    if len(materials.job.spec.graphs) > 1:
        spec["graph"] = materials.graph
    with tracker.separately():
        function = instantiate(spec, "load", path)
    if not callable(function):
        raise WeightsmithError(
            f"load: {spec['_target_']} returned {type(function).__name__}. "
            "It must return a function that takes the input tensors and returns the outputs."
        )
    binding = Binding(function, materials.model().tensors)

    def run(inputs: Tensors) -> Any:
        with tracker.separately():
            return binding.call(function, list(inputs.values()))

    yield run
