"""Making the inputs of one graph at given sizes: from real samples, by the recipe's kind, or at random."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path

import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.data import Samples, open_data, open_sounds
from weightsmith.models.inputs import (
    Case,
    Tensors,
    batch_size,
    filled_input,
    fit_samples,
    random_input,
    shape_at,
)
from weightsmith.models.kinds.base import Batches
from weightsmith.models.placement import on_host
from weightsmith.models.seeding import seeded
from weightsmith.models.session import ModelSession
from weightsmith.schema.base import Data
from weightsmith.schema.dims import derive, example_sizes
from weightsmith.schema.kind import FROM_KIND
from weightsmith.schema.model import ModelSpec


class InputMaker:
    """The inputs of one graph. They are the same for every model that runs it."""

    def __init__(
        self,
        session: ModelSession,
        spec: ModelSpec,
        root: Path,
        isolated: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`isolated` goes around the kind's code, which may call the reference to make its inputs."""
        self._session = session
        self._spec = spec
        self._tensors = spec.tensors
        self._root = root
        self._isolated_call = isolated

    @cached_property
    def example(self) -> Case:
        """The inputs at the example size."""
        return self.case(self._example_sizes())

    @cached_property
    def data(self) -> dict[str, Samples]:
        """The real samples, for the inputs that have any."""
        declared = {name: spec.data for name, spec in self._tensors.items() if spec.data}
        from_files = self.open_data({name: data for name, data in declared.items() if data != FROM_KIND})
        batches = self.batches
        if batches is None or not batches.is_real:
            return from_files
        # These entries only give the number of samples. `case` asks the kind for the tensors.
        from_kind = {}
        for name in declared:
            shape = (batches.count, *[0] * (len(self._tensors[name].axes) - 1))
            from_kind[name] = Samples(name, shape, None, batches.files)
        return from_kind | from_files

    @cached_property
    def batches(self) -> Batches | None:
        """What makes the inputs that come from the recipe's kind, if there are any."""
        if all(spec.data != FROM_KIND for spec in self._tensors.values()):
            return None
        reference = self._session.reference()
        with self._isolated():
            return self._session.kind.batches(lambda: reference.module, self._spec)

    def open_data(self, data: Mapping[str, Data]) -> dict[str, Samples]:
        """Open the samples that `data` names for each input."""
        opened = {}
        for name, each in data.items():
            if isinstance(each, dict) and "audio" in each and "_target_" not in each:
                opened[name] = self._open_sounds(each, name)
                continue
            # A function may draw its samples at random.
            with seeded(self._spec.seed):
                opened[name] = open_data(each, name, self._root)
        return opened

    def _open_sounds(self, data: Data, name: str) -> Samples:
        spec = self._tensors[name]
        if "float" not in spec.dtype:
            raise WeightsmithError(
                f"audio gives floats from -1 to 1, and the input '{name}' is {spec.dtype}. "
                "Give `data` a function that reads the files."
            )
        example = shape_at(spec, self._example_sizes())
        return open_sounds(data, name, self._root, spec.axes, example, is_stream=bool(self._spec.feeds))

    def _example_sizes(self) -> dict[str, int]:
        return example_sizes({name: self._spec.dims[name] for name in self._spec.named_dims})

    def sample_sizes(self, rows: Sequence[int]) -> dict[str, int]:
        """The sizes that the kind's samples at `rows` have along named axes."""
        if self.batches is None:
            return {}
        with self._isolated():
            shapes = self.batches.shapes(rows)
        sizes = {}
        for name, shape in shapes.items():
            if name in self._tensors:
                axes = zip(self._tensors[name].axes, shape, strict=False)
                sizes.update({axis: size for axis, size in axes if isinstance(axis, str)})
        return sizes

    def case(
        self,
        dims: Mapping[str, int],
        draw: int = 0,
        rows: Sequence[int] = (),
        data: Mapping[str, Samples] | None = None,
        is_filled: bool = False,
    ) -> Case:
        """Inputs of these sizes: the samples at `rows`, or else their batch number `draw`, or else noise.

        `data` replaces the recipe's samples. If `is_filled`, a kind repeats a short sample as padding.
        """
        derived = derive(self._spec.dims, dims)
        sizes = {name: derived[name] for name in self._spec.named_dims}
        if data is None:
            data = self.data
        from_kind = self._made_by_kind(sizes, draw, rows, is_filled)
        inputs = {}
        for name, spec in self._tensors.items():
            shape = shape_at(spec, sizes)
            if name in from_kind and not (name in data and data[name].read):
                inputs[name] = from_kind[name]
            elif name in data:
                batch = _batch_rows(batch_size(data[name], shape), draw, rows)
                inputs[name] = fit_samples(data[name], spec, shape, name, batch, is_padded=bool(rows))
            elif spec.fill is not None:
                inputs[name] = filled_input(spec, sizes)
            else:
                inputs[name] = random_input(spec, shape, name, self._spec.seed, draw)
        return Case(sizes, inputs, tuple(rows))

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        with self._isolated_call(), self._session.placement.for_any_inputs():
            yield

    def _made_by_kind(
        self, sizes: Mapping[str, int], draw: int, rows: Sequence[int], is_filled: bool
    ) -> Tensors:
        if self.batches is None:
            return {}
        shapes = {name: shape_at(spec, sizes) for name, spec in self._tensors.items()}
        wanted = {name: spec for name, spec in self._tensors.items() if spec.data == FROM_KIND}
        count = shapes[next(iter(wanted))][0]
        batch = [row % self.batches.count for row in _batch_rows(count, draw, rows)]
        make = self.batches.make_filled if is_filled else self.batches.make
        with self._isolated():
            made = make(batch, shapes)
        for name in wanted:
            if name not in made or made[name].shape != shapes[name]:
                raise WeightsmithError(
                    f"the samples don't fit the input '{name}', which is {list(shapes[name])}. "
                    "Leave it to the kind, or give it `data`, `range` or `fill`."
                )
        return {
            name: on_host(made[name]).to(getattr(torch, spec.dtype)).contiguous()
            for name, spec in wanted.items()
        }


def _batch_rows(count: int, draw: int, rows: Sequence[int]) -> list[int]:
    """The rows of a batch of `count` samples: `rows`, repeated to fill it, or else batch number `draw`."""
    if rows:
        return [rows[index % len(rows)] for index in range(count)]
    return list(range(draw * count, (draw + 1) * count))
