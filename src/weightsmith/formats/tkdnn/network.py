"""From a trace to the artifact: a name for every value, the index, and the content of every file."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch

from weightsmith.checkpoints.writers.file import PreallocatedFile
from weightsmith.formats.tkdnn.arguments import encode_arguments
from weightsmith.formats.tkdnn.index import (
    FORMAT,
    INDEX_FILE,
    VERSION,
    Constant,
    Dump,
    Index,
    IndexPort,
    Layer,
    Operation,
    Part,
    encode_index,
)
from weightsmith.formats.tkdnn.layers import WeightedLayer, find_layers
from weightsmith.formats.tkdnn.trace import Call, Return, Trace, Value
from weightsmith.storage.flat_names import check_file_names, dashed, file_stem, folded
from weightsmith.tensors.parallel import parallel_map


@dataclass(frozen=True)
class Network:
    index: Index
    # The arrays in each file, in order.
    contents: dict[str, list[torch.Tensor]]
    # What torch computed, by the index's names.
    values: dict[str, torch.Tensor]
    # The modules whose Python code looked at values, and so may take another path for another input.
    peeking: list[str]

    @property
    def outputs(self) -> dict[str, torch.Tensor]:
        return {port.name: self.values[port.value] for port in self.index.outputs}

    def write(self, folder: Path, threads: int | None) -> None:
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
    return _Builder(trace, find_layers(trace, model, separate_bias)).network(activations)


class _Builder:
    def __init__(self, trace: Trace, layers: dict[Call, WeightedLayer]) -> None:
        self._trace, self._layers = trace, layers
        self._contents: dict[str, list[torch.Tensor]] = {}
        self._constants: list[Constant] = []
        self._layer_files: dict[str, list[str]] = {}
        self._names: dict[Value, str] = {}
        self._taken: set[str] = set()
        # The stem of each dump, its value, and the module that returned it.
        self._dumps: list[tuple[str, Value, str | None]] = []

    def network(self, activations: bool) -> Network:
        trace = self._trace
        self._name_values()
        steps: list[Layer | Operation] = []
        for call in trace.calls:
            layer = self._layers.get(call)
            if layer is None:
                steps.append(self._operation(call))
            elif layer.output is call.outputs[0]:
                steps.append(self._layer(layer))
        files = ((file, module) for module, files in self._layer_files.items() for file in files)
        check_file_names(files, "Rename one of the modules.")
        inputs, outputs = self._ports(trace.inputs), self._ports(trace.outputs)
        debug = self._debug() if activations else ()
        index = Index(
            FORMAT, VERSION, inputs, outputs, tuple(steps), debug, tuple(self._constants), tuple(trace.unused)
        )
        values = {name: value.data for value, name in self._names.items()}
        return Network(index, self._contents, values, list(dict.fromkeys(trace.peeking)))

    def _name_values(self) -> None:
        """A value is named after the first module that returns it, or else after what made it."""
        trace = self._trace
        returns = {event: _stems(event) for event in trace.events if isinstance(event, Return)}
        inputs = [
            (f"input.{dashed(name)}" if position else "input", value)
            for position, (name, value) in enumerate(trace.inputs.items())
        ]
        outputs = [
            (f"output.{dashed(name)}" if len(trace.outputs) > 1 else "output", value)
            for name, value in trace.outputs.items()
        ]
        for stem, value in (*inputs, *(pair for pairs in returns.values() for pair in pairs), *outputs):
            self._taken.add(folded(stem))
            if value.varies:
                self._names.setdefault(value, stem)
        ends = {value for layer in self._layers.values() for value in (layer.input, layer.output)}
        self._dumps += ((stem, value, None) for stem, value in inputs)
        for event in trace.events:
            if isinstance(event, Return):
                self._dumps += ((stem, value, event.module) for stem, value in returns[event])
                continue
            for value in event.outputs:
                if value not in self._names:
                    self._names[value] = self._unique(_scoped(event.module, event.type))
                    if value in ends:
                        self._dumps.append((self._names[value], value, None))
        self._dumps += ((stem, value, "") for stem, value in outputs)

    def _unique(self, stem: str) -> str:
        candidates = (f"{stem}.{number}" if number > 1 else stem for number in count(1))
        name = next(name for name in candidates if folded(name) not in self._taken)
        self._taken.add(folded(name))
        return name

    def _name(self, value: Value, module: str = "") -> str:
        """The value's name. One that has none yet is a constant, and gets a file."""
        if value not in self._names:
            name = self._unique(file_stem(value.names[0]) if value.names else _scoped(module, "constant"))
            self._names[value] = name
            self._constants.append(Constant(name, f"constants/{name}.bin", _dtype(value), _shape(value)))
            self._contents[self._constants[-1].file] = [value.data]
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
        parts, offset = [], 0
        for name, array in layer.arrays.items():
            parts.append(Part(name, offset, tuple(array.shape)))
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
        module, arrays = layer.modules[0], list(layer.arrays.values())
        files = self._layer_files.setdefault(module, [])
        for file in files:
            if len(self._contents[file]) == len(arrays) and all(
                map(torch.equal, self._contents[file], arrays)
            ):
                return file
        files.append(f"layers/{file_stem(module or 'model')}{f'.{len(files) + 1}' if files else ''}.bin")
        self._contents[files[-1]] = arrays
        return files[-1]

    def _debug(self) -> tuple[Dump, ...]:
        fused = {
            call.outputs[0]: f"debug/{self._names[layer.output]}.bin"
            for call, layer in self._layers.items()
            if layer.output is not call.outputs[0]
        }
        # By when the value was made: a module may return one long after the next layer has read it.
        made = {value: position for position, call in enumerate(self._trace.calls) for value in call.outputs}
        dumps = []
        for stem, value, module in sorted(self._dumps, key=lambda dump: made.get(dump[1], -1)):
            data = as_floats(value.data)
            dumps.append(
                Dump(f"debug/{stem}.bin", self._name(value), tuple(data.shape), module, fused.get(value))
            )
            self._contents[dumps[-1].file] = [data]
        owners = ((dump.file, dump.module or dump.value) for dump in dumps)
        check_file_names(owners, "Rename one of them, or set activations: false.")
        return tuple(dumps)


def as_floats(data: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(data) if data.is_complex() else data).float()


def _stems(event: Return) -> list[tuple[str, Value]]:
    """Module paths lose their dots, so whatever follows a dot can't be mistaken for another module."""
    stem = file_stem(event.module)
    if folded(stem) in ("input", "output"):
        stem += ".module"
    if event.count > 1:
        stem += f".call{event.count}"
    values = event.values.items()
    return [(f"{stem}.{dashed(path)}" if path else stem, value) for path, value in values if value.varies]


def _scoped(module: str, name: str) -> str:
    return f"{file_stem(module or 'model')}.{name}"


def _shape(value: Value) -> tuple[int, ...]:
    return tuple(value.data.shape)


def _dtype(value: Value) -> str:
    return str(value.data.dtype).removeprefix("torch.")
