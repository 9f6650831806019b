"""The pickle in a torch file, in the few opcodes that `torch.load` accepts by default.

Python's pickler won't do: its bytes depend on which strings are one object, and it imports what it names.
"""

import struct
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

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

_PROTOCOL_2, _STOP = b"\x80\x02", b"."
_MARK, _TUPLE, _EMPTY_TUPLE = b"(", b"t", b")"
_EMPTY_LIST, _APPENDS, _EMPTY_DICT, _SETITEMS = b"]", b"e", b"}", b"u"
_NONE, _TRUE, _FALSE = b"N", b"\x88", b"\x89"
_BININT1, _BININT, _LONG1, _BINFLOAT, _BINUNICODE = b"K", b"J", b"\x8a", b"G", b"X"
_GLOBAL, _REDUCE, _BUILD, _BINPERSID, _BINPUT, _BINGET = b"c", b"R", b"b", b"Q", b"q", b"h"


def pickle_tree(tree: Any) -> tuple[bytes, list[Tensor]]:
    """The pickle, and the distinct tensors that it refers to as the storages "0", "1" and so on."""
    pickler = _Pickler()
    pickler.value(tree)
    return b"".join((_PROTOCOL_2, pickler.output, _STOP)), list(pickler.storages)


class _Pickler:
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
                self.output += _NONE
            case bool():
                self.output += _TRUE if value else _FALSE
            case int():
                self.output += _integer(value)
            case float():
                self.output += _BINFLOAT + struct.pack(">d", value)
            case Weights():
                self._state_dict(value)
            case Mapping():
                self.output += _EMPTY_DICT
                self._items(value)
            case list():
                self.output += _EMPTY_LIST
                self._marked(value, _APPENDS)
            case tuple():
                self._marked(value, _TUPLE)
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
        self.output += _MARK
        for value in values:
            self.value(value)
        self.output += opcode

    def _items(self, mapping: Mapping[Any, Any]) -> None:
        self._marked(chain.from_iterable(mapping.items()), _SETITEMS)

    def _global(self, name: str) -> bytes:
        if name in self._globals:
            return _BINGET + bytes([self._globals[name]])
        self._globals[name] = len(self._globals)
        return _GLOBAL + f"{name}\n".encode() + _BINPUT + bytes([self._globals[name]])

    def _call(self, function: str, *arguments: Any) -> None:
        self.output += self._global(function)
        self._marked(arguments, _TUPLE + _REDUCE)

    def _ordered_dict(self) -> bytes:
        return self._global("collections\nOrderedDict") + _EMPTY_TUPLE + _REDUCE

    def _state_dict(self, weights: Weights) -> None:
        self.output += self._ordered_dict()
        self._items(dict(weights.items()) | weights.extras)
        if weights.metadata:
            self.output += _EMPTY_DICT + _MARK + _text("_metadata") + self._ordered_dict()
            self._items(weights.metadata)
            self.output += _SETITEMS + _BUILD

    def _tensor(self, tensor: Tensor) -> None:
        key = self.storages.setdefault(tensor, len(self.storages))
        alike = tensor.dtype.name, tensor.shape
        if (record := self._records.get(alike)) is None:
            record = self._record(tensor)
            # The first may spell out names that later ones only refer to.
            self._records[alike] = self._record(tensor)
        self.output += record[0] + _text(str(key)) + record[1]

    def _record(self, tensor: Tensor) -> tuple[bytes, bytes]:
        typed = _STORAGES.get(tensor.dtype.name)
        before = (
            self._global(f"torch._utils\n_rebuild_tensor_v{2 if typed else 3}"),
            _MARK + _MARK + _STORAGE,
            self._global(f"torch\n{typed}Storage" if typed else "torch.storage\nUntypedStorage"),
        )
        after = (
            _CPU + _integer(tensor.size if typed else tensor.nbytes) + _TUPLE + _BINPERSID,
            _layout(tensor.shape),
            # These are requires_grad and the backward hooks.
            _FALSE + self._ordered_dict(),
            b"" if typed else self._global(f"torch\n{tensor.dtype.name}"),
            _TUPLE + _REDUCE,
        )
        return b"".join(before), b"".join(after)


def _layout(shape: tuple[int, ...]) -> bytes:
    """The offset, shape and strides of a contiguous tensor."""
    strides, stride = [], 1
    for length in reversed(shape):
        strides.append(stride)
        stride *= max(length, 1)
    return _integer(0) + _integers(shape) + _integers(reversed(strides))


def _text(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogatepass")
    return _BINUNICODE + len(encoded).to_bytes(4, "little") + encoded


def _integer(number: int) -> bytes:
    if 0 <= number < 256:
        return _BININT1 + bytes([number])
    if -(2**31) <= number < 2**31:
        return _BININT + number.to_bytes(4, "little", signed=True)
    length = number.bit_length() // 8 + 1
    if length > 255:
        raise WeightsmithError(f"torch.load refuses an integer of {number.bit_length()} bits")
    return _LONG1 + bytes([length]) + number.to_bytes(length, "little", signed=True)


def _integers(numbers: Iterable[int]) -> bytes:
    return _MARK + b"".join(_integer(int(number)) for number in numbers) + _TUPLE


_STORAGE, _CPU = _text("storage"), _text("cpu")
