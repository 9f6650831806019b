"""Writes torch's zip container, streamed, with bytes that depend only on content.

The pickle is written here, in the few opcodes that `torch.load` accepts by default. Python's pickler won't
do: its bytes depend on which strings are one object, and it imports what it names.
"""

import pickle
import struct
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.writers.zip_archive import write_zip
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.digests import data_digest
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.weights import Weights

# Dtypes that came later have no storage class, and are rebuilt from untyped bytes.
_STORAGES = {
    "float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16",
    "int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte", "bool": "Bool",
    "complex64": "ComplexFloat", "complex128": "ComplexDouble",
}  # fmt: skip


def write_torch(path: Path, tree: Any, threads: int | None = None) -> None:
    """Write plain data in which `Weights` and lazy tensors may be nested.

    `Weights` become a state dict with its `_metadata`. A tensor that appears twice is stored once.
    """
    data, storages = _pickle_tree(tree)
    # There is no .format_version: it would promise the very record layout of torch's own zip writer,
    # and without it torch looks each offset up.
    members: dict[str, Tensor | bytes] = {"archive/data.pkl": data, "archive/byteorder": b"little"}
    members |= {f"archive/data/{key}": tensor for key, tensor in enumerate(storages)}
    members["archive/version"] = b"3\n"
    write_zip(path, members, threads)


def _pickle_tree(tree: Any) -> tuple[bytes, list[Tensor]]:
    """The pickle, and the distinct tensors that it refers to as the storages "0", "1" and so on."""
    pickler = _TorchPickler()
    pickler.value(tree)
    protocol_2 = pickle.PROTO + b"\x02"
    return b"".join((protocol_2, pickler.output, pickle.STOP)), list(pickler.storages)


class _TorchPickler:
    """Appends the instructions for plain data and lazy tensors to `output`."""

    def __init__(self) -> None:
        self.output = bytearray()
        self.storages: dict[Tensor, int] = {}
        self._globals: dict[str, int] = {}
        # What stands before and after the storage's key, for each dtype and shape.
        self._records: dict[tuple[str, tuple[int, ...]], tuple[bytes, bytes]] = {}

    def value(self, value: Any) -> None:
        match value:
            case str():
                self.output += _text(value)
            case Tensor():
                self._tensor(value)
            case None:
                self.output += pickle.NONE
            case bool():
                self.output += pickle.NEWTRUE if value else pickle.NEWFALSE
            case int():
                self.output += _integer(value)
            case float():
                self.output += pickle.BINFLOAT + struct.pack(">d", value)
            case Weights():
                self._state_dict(value)
            case Mapping():
                self.output += pickle.EMPTY_DICT
                self._items(value)
            case list():
                self.output += pickle.EMPTY_LIST
                self._marked(value, pickle.APPENDS)
            case tuple():
                self._marked(value, pickle.TUPLE)
            case set() | frozenset():
                self._call("__builtin__\nset", sorted(value, key=data_digest))
            case bytes():
                self._call("_codecs\nencode", value.decode("latin1"), "latin1")
            case bytearray():
                self._call("__builtin__\nbytearray", bytes(value))
            case complex():
                self._call("__builtin__\ncomplex", value.real, value.imag)
            case _:
                raise WeightsmithError(
                    f"a {type(value).__name__} is not plain data, so torch.load would refuse the file"
                )

    def _marked(self, values: Iterable[Any], opcode: bytes) -> None:
        """Write a MARK, the values, and the opcode that consumes them."""
        self.output += pickle.MARK
        for value in values:
            self.value(value)
        self.output += opcode

    def _items(self, mapping: Mapping[Any, Any]) -> None:
        self._marked(chain.from_iterable(mapping.items()), pickle.SETITEMS)

    def _global(self, name: str) -> bytes:
        """The instructions that push a class or function: its name the first time, and later a reference."""
        if name in self._globals:
            return pickle.BINGET + bytes([self._globals[name]])
        self._globals[name] = len(self._globals)
        return pickle.GLOBAL + f"{name}\n".encode() + pickle.BINPUT + bytes([self._globals[name]])

    def _call(self, function: str, *arguments: Any) -> None:
        self.output += self._global(function)
        self._marked(arguments, pickle.TUPLE + pickle.REDUCE)

    def _ordered_dict(self) -> bytes:
        return self._global("collections\nOrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE

    def _state_dict(self, weights: Weights) -> None:
        self.output += self._ordered_dict()
        self._items(dict(weights.items()) | weights.extras)
        if weights.metadata:
            self.output += pickle.EMPTY_DICT + pickle.MARK + _text("_metadata") + self._ordered_dict()
            self._items(weights.metadata)
            self.output += pickle.SETITEMS + pickle.BUILD

    def _tensor(self, tensor: Tensor) -> None:
        key = self.storages.setdefault(tensor, len(self.storages))
        form = tensor.dtype.name, tensor.shape
        record = self._records.get(form)
        if record is None:
            record = self._record(tensor)
            # The first record may spell out globals. Later ones only refer to them, so it is made again.
            self._records[form] = self._record(tensor)
        before_key, after_key = record
        self.output += before_key + _text(str(key)) + after_key

    def _record(self, tensor: Tensor) -> tuple[bytes, bytes]:
        """The instructions that rebuild a tensor: those before its storage's key, and those after it."""
        typed = _STORAGES.get(tensor.dtype.name)
        if typed:
            rebuild = self._global("torch._utils\n_rebuild_tensor_v2")
            storage_class = self._global(f"torch\n{typed}Storage")
            length = tensor.size
        else:
            rebuild = self._global("torch._utils\n_rebuild_tensor_v3")
            storage_class = self._global("torch.storage\nUntypedStorage")
            length = tensor.nbytes
        before = rebuild + pickle.MARK + pickle.MARK + _text("storage") + storage_class
        after = _text("cpu") + _integer(length) + pickle.TUPLE + pickle.BINPERSID
        after += _layout(tensor.shape)
        # These are requires_grad and the backward hooks.
        after += pickle.NEWFALSE + self._ordered_dict()
        if not typed:
            after += self._global(f"torch\n{tensor.dtype.name}")
        return before, after + pickle.TUPLE + pickle.REDUCE


def _layout(shape: tuple[int, ...]) -> bytes:
    """The offset, shape and strides of a contiguous tensor."""
    strides = []
    stride = 1
    for length in reversed(shape):
        strides.append(stride)
        stride *= max(length, 1)
    return _integer(0) + _integers(shape) + _integers(reversed(strides))


def _text(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + len(encoded).to_bytes(4, "little") + encoded


def _integer(number: int) -> bytes:
    if 0 <= number < 256:
        return pickle.BININT1 + bytes([number])
    if -(2**31) <= number < 2**31:
        return pickle.BININT + number.to_bytes(4, "little", signed=True)
    length = number.bit_length() // 8 + 1
    if length > 255:
        raise WeightsmithError(f"torch.load refuses an integer of {number.bit_length()} bits")
    return pickle.LONG1 + bytes([length]) + number.to_bytes(length, "little", signed=True)


def _integers(numbers: Iterable[int]) -> bytes:
    return pickle.MARK + b"".join(_integer(int(number)) for number in numbers) + pickle.TUPLE
