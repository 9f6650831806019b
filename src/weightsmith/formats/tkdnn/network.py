"""From a trace to the artifact: a name for every value, the index, and the content of every file."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from weightsmith.checkpoints.writers.file import PreallocatedFile
from weightsmith.formats.tkdnn.arguments import encode_arguments
from weightsmith.formats.tkdnn.index import (
    FORMAT,
    INDEX_FILE,
    VERSION,
    Constant,
    Dump,
    FilePart,
    Index,
    IndexPort,
    Layer,
    Operation,
    encode_index,
)
from weightsmith.formats.tkdnn.layers import WeightedLayer, find_layers
from weightsmith.formats.tkdnn.trace import Call, Return, Trace, Value
from weightsmith.storage.flat_names import check_file_names, dashed, file_stem, folded
from weightsmith.threads import parallel_map


@dataclass(frozen=True)
class Network:
    """The artifact in memory, with the values that its files are checked against."""

    index: Index
    # The arrays in each file, in order.
    contents: dict[str, list[torch.Tensor]]
    # What torch computed, by the index's names.
    values: dict[str, torch.Tensor]
    # The modules whose Python code looked at values, and so may take another path for another input.
    value_readers: list[str]

    @property
    def outputs(self) -> dict[str, torch.Tensor]:
        """The model's outputs in the traced run."""
        return {port.name: self.values[port.value] for port in self.index.outputs}

    def write(self, folder: Path, threads: int | None) -> None:
        """Write all the files, and the index last."""

        def write_file(file: str) -> None:
            with PreallocatedFile(folder / file) as output:
                offset = 0
                for array in self.contents[file]:
                    output.write(offset, array.contiguous().reshape(-1).view(torch.uint8).numpy().data)
                    offset += array.nbytes

        for name in {"layers", *(file.partition("/")[0] for file in self.contents)}:
            (folder / name).mkdir(parents=True, exist_ok=True)
        parallel_map(write_file, self.contents, threads)
        (folder / INDEX_FILE).write_bytes(encode_index(self.index))


def describe_network(trace: Trace, model: torch.nn.Module, separate_bias: bool, activations: bool) -> Network:
    """The network of a traced run. With `activations`, it has the dumps of debug/ too."""
    return _NetworkBuilder(trace, find_layers(trace, model, separate_bias)).build(activations)


def as_floats(data: torch.Tensor) -> torch.Tensor:
    """A value as its dump holds it: float32, with a last axis of 2 for complex numbers."""
    if data.is_complex():
        data = torch.view_as_real(data)
    return data.float()


class _PlannedDump(NamedTuple):
    stem: str
    value: Value
    # The module that returned the value: empty for the model itself, and None for an input.
    module: str | None


class _NetworkBuilder:
    def __init__(self, trace: Trace, layers: dict[Call, WeightedLayer]) -> None:
        self._trace = trace
        self._layers = layers
        self._contents: dict[str, list[torch.Tensor]] = {}
        self._constants: list[Constant] = []
        # Each module's files.
        self._layer_files: dict[str, list[str]] = {}
        self._names: dict[Value, str] = {}
        # The names in use, in the form in which a file system may compare them.
        self._taken: set[str] = set()
        self._dumps: list[_PlannedDump] = []

    def build(self, activations: bool) -> Network:
        trace = self._trace
        self._name_values()
        steps: list[Layer | Operation] = []
        for call in trace.calls:
            layer = self._layers.get(call)
            if layer is None:
                steps.append(self._operation(call))
            elif layer.output is call.outputs[0]:
                # A fused layer is one step, at the position of its BatchNorm.
                steps.append(self._layer(layer))
        owners = [(file, module) for module, files in self._layer_files.items() for file in files]
        check_file_names(owners, "Rename one of the modules.")
        inputs = self._ports(trace.inputs)
        outputs = self._ports(trace.outputs)
        debug = self._debug() if activations else ()
        index = Index(
            format=FORMAT,
            version=VERSION,
            inputs=inputs,
            outputs=outputs,
            steps=tuple(steps),
            debug=debug,
            constants=tuple(self._constants),
            unused=tuple(trace.unused),
        )
        values = {name: value.data for value, name in self._names.items()}
        return Network(index, self._contents, values, list(dict.fromkeys(trace.value_readers)))

    def _name_values(self) -> None:
        """Name each value that depends on the inputs, and plan the dumps.

        A value is named after the first module that returns it, or else after the operator that made it.
        """
        trace = self._trace
        inputs = _input_dumps(trace)
        outputs = _output_dumps(trace)
        by_return = {event: _return_dumps(event) for event in trace.events if isinstance(event, Return)}
        returned = [dump for dumps in by_return.values() for dump in dumps]
        for dump in (*inputs, *returned, *outputs):
            self._taken.add(folded(dump.stem))
            if dump.value.varies:
                self._names.setdefault(dump.value, dump.stem)

        # What a layer reads or gives is dumped even if no module returns it.
        layer_values = {value for layer in self._layers.values() for value in (layer.input, layer.output)}
        self._dumps += inputs
        for event in trace.events:
            if isinstance(event, Return):
                self._dumps += by_return[event]
                continue
            for value in event.outputs:
                if value not in self._names:
                    self._names[value] = self._unique(_scoped(event.module, event.type))
                    if value in layer_values:
                        self._dumps.append(_PlannedDump(self._names[value], value, None))
        self._dumps += outputs

    def _unique(self, stem: str) -> str:
        """Take the name `stem`, or else the first of `stem.2`, `stem.3` and so on that is free."""
        name = stem
        number = 1
        while folded(name) in self._taken:
            number += 1
            name = f"{stem}.{number}"
        self._taken.add(folded(name))
        return name

    def _name(self, value: Value, module: str = "") -> str:
        """The value's name. One that has none yet is a constant, and gets a file."""
        if value not in self._names:
            stem = file_stem(value.names[0]) if value.names else _scoped(module, "constant")
            name = self._unique(stem)
            file = f"constants/{name}.bin"
            self._names[value] = name
            self._constants.append(Constant(name, file, _dtype(value), _shape(value)))
            self._contents[file] = [value.data]
        return self._names[value]

    def _ports(self, values: dict[str, Value]) -> tuple[IndexPort, ...]:
        return tuple(
            IndexPort(name, self._name(value), _dtype(value), _shape(value)) for name, value in values.items()
        )

    def _operation(self, call: Call) -> Operation:
        return Operation(
            type=call.type,
            operator=call.operator,
            module=call.module,
            inputs=tuple(self._name(value, call.module) for value in call.inputs),
            outputs=tuple(map(self._name, call.outputs)),
            output_shapes=tuple(map(_shape, call.outputs)),
            arguments=encode_arguments(call, self._name),
        )

    def _layer(self, layer: WeightedLayer) -> Layer:
        parts = []
        offset = 0
        for name, array in layer.arrays.items():
            parts.append(FilePart(name, offset, tuple(array.shape)))
            offset += array.numel()
        return Layer(
            type=layer.type,
            file=self._layer_file(layer),
            modules=layer.modules,
            input=self._name(layer.input),
            output=self._name(layer.output),
            input_dims=layer.input_dims,
            output_dims=layer.output_dims,
            output_shape=_shape(layer.output),
            kernel=layer.kernel,
            stride=layer.stride,
            padding=layer.padding,
            groups=layer.groups,
            batchnorm="mean" in layer.arrays,
            additional_bias="mean" in layer.arrays and "bias" in layer.arrays,
            parts=tuple(parts),
        )

    def _layer_file(self, layer: WeightedLayer) -> str:
        """A module's calls share a file, unless they differ, as with another BatchNorm after each."""
        module = layer.modules[0]
        arrays = list(layer.arrays.values())
        files = self._layer_files.setdefault(module, [])
        for file in files:
            stored = self._contents[file]
            if len(stored) == len(arrays) and all(map(torch.equal, stored, arrays)):
                return file
        stem = file_stem(module or "model")
        if files:
            stem += f".{len(files) + 1}"
        file = f"layers/{stem}.bin"
        files.append(file)
        self._contents[file] = arrays
        return file

    def _debug(self) -> tuple[Dump, ...]:
        """Give each planned dump its file."""
        fused_into = {
            call.outputs[0]: f"debug/{self._names[layer.output]}.bin"
            for call, layer in self._layers.items()
            if layer.output is not call.outputs[0]
        }
        # In the order in which the values were made: a module may return one long after a layer has read it.
        made_at = {
            value: position for position, call in enumerate(self._trace.calls) for value in call.outputs
        }
        dumps = []
        for stem, value, module in sorted(self._dumps, key=lambda dump: made_at.get(dump.value, -1)):
            file = f"debug/{stem}.bin"
            data = as_floats(value.data)
            dumps.append(Dump(file, self._name(value), tuple(data.shape), module, fused_into.get(value)))
            self._contents[file] = [data]
        owners = [(dump.file, dump.module or dump.value) for dump in dumps]
        check_file_names(owners, "Rename one of them, or set activations: false.")
        return tuple(dumps)


def _input_dumps(trace: Trace) -> list[_PlannedDump]:
    """The first input is `input`, and any other `input.NAME`."""
    dumps = []
    for position, (name, value) in enumerate(trace.inputs.items()):
        stem = "input" if position == 0 else f"input.{dashed(name)}"
        dumps.append(_PlannedDump(stem, value, None))
    return dumps


def _output_dumps(trace: Trace) -> list[_PlannedDump]:
    """An only output is `output`, and each of several `output.NAME`."""
    dumps = []
    for name, value in trace.outputs.items():
        stem = "output" if len(trace.outputs) == 1 else f"output.{dashed(name)}"
        dumps.append(_PlannedDump(stem, value, ""))
    return dumps


def _return_dumps(event: Return) -> list[_PlannedDump]:
    """The dumps of what a module returned from one call.

    Module paths lose their dots, so whatever follows a dot can't be mistaken for another module.
    """
    module_stem = file_stem(event.module)
    if folded(module_stem) in ("input", "output"):
        module_stem += ".module"
    if event.count > 1:
        module_stem += f".call{event.count}"
    dumps = []
    for path, value in event.values.items():
        if value.varies:
            stem = f"{module_stem}.{dashed(path)}" if path else module_stem
            dumps.append(_PlannedDump(stem, value, event.module))
    return dumps


def _scoped(module: str, name: str) -> str:
    return f"{file_stem(module or 'model')}.{name}"


def _shape(value: Value) -> tuple[int, ...]:
    return tuple(value.data.shape)


def _dtype(value: Value) -> str:
    return str(value.data.dtype).removeprefix("torch.")
