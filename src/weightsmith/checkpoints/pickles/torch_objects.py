"""Unpickles torch's files, with stand-ins for the functions that rebuild its tensors.

An ordinary tensor takes some 30 pickle instructions. For speed, `TorchUnpickler.shortcut` matches them all
with one regular expression.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import Blob
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.pickles.torch_distributed import SAVE_WHOLE, distributed_tensor
from weightsmith.checkpoints.pickles.unpickle import Unpickler
from weightsmith.checkpoints.tree import Global, Inert, Quantized, Unreadable
from weightsmith.checkpoints.views import StoredTensor, checked_shape
from weightsmith.tensors.dtypes import DTYPES, FLOAT32, DType
from weightsmith.tensors.tensor import CHUNK, Array, ArrayTensor, StreamTensor, Tensor

_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "UntypedStorage": "uint8",
    "_UntypedStorage": "uint8",
    "QInt8Storage": "int8",
    "QUInt8Storage": "uint8",
    "QInt32Storage": "int32",
    "QUInt4x2Storage": "uint8",
    "QUInt2x4Storage": "uint8",
}

# Reasons for an `Unreadable`.
QUANTIZED = "is packed by torch.ao, and can't be unpacked. Use the checkpoint from before quantizing."
_UNREADABLE = {
    "torch._utils._rebuild_meta_tensor_no_storage": (
        "was saved from the meta device, and has no values. Load the weights before saving."
    ),
    "torch._utils._rebuild_nested_tensor": "is a nested tensor. Save it padded, or as separate tensors.",
    "torch.distributed._shard.sharded_tensor.api.ShardedTensor": (
        f"is one rank's shard of a distributed tensor. {SAVE_WHOLE}"
    ),
}


# The instructions that store in the memo, fetch from it, and push an integer or a tuple of integers.
_PUT = rb"(?:r....|q.)"
_GET = rb"(?:h.|j....)"
_INTEGER = rb"(?:K.|M..|J....)"
_TUPLE = rb"(?:%s{1,3}[\x85-\x87]|\)|\(%s{0,32}t)" % (_INTEGER, _INTEGER)

# The instructions for an ordinary tensor. After the function comes its storage (a tag, a class, a key, a
# device and a length), and then the offset, the shape, the strides, requires_grad and an empty dict of hooks.
_TENSOR_RECORD = re.compile(
    rb"""
    (?P<function>%(get)s) \( \( (?:%(get)s | X\x07\0\0\0storage) (?P<kind>%(get)s)
    (?:X (?P<key_length>.) \0\0\0 (?P<key>\d+) (?P<key_put>%(put)s)? | (?P<key_get>%(get)s))
    (?:%(get)s | X\x03\0\0\0cpu | X\x06\0\0\0cuda:\d) %(put)s?
    (?P<count>%(integer)s) N? t %(put)s? Q
    (?P<offset>%(integer)s) (?P<shape>%(tuple)s) %(put)s? (?P<strides>%(tuple)s) %(put)s?
    [\x88\x89] %(get)s \) R %(put)s? t %(put)s? R
    """
    % {b"get": _GET, b"put": _PUT, b"integer": _INTEGER, b"tuple": _TUPLE},
    re.DOTALL | re.VERBOSE,
)
# The size of the cache of parsed records.
_MOST_FORMS = 1024


@dataclass(slots=True, eq=False)
class _PickledStorage:
    """Stands in for a torch storage: the bytes that tensors view, and their dtype."""

    blob: Blob
    dtype: DType
    # In bytes. Only old files have storages that are views of another.
    start: int = 0


class _StorageView(NamedTuple):
    """Which elements of a storage make up a tensor. `start` is in bytes."""

    dtype_name: str
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    negated: bool
    conjugated: bool


class TorchUnpickler(Unpickler):
    """An unpickler that makes lazy tensors.

    `blob_for` gives a storage's bytes from its key, length and dtype. It is None if the file has no storages.
    """

    def __init__(self, blob_for: Callable[[str, int, DType], Blob] | None, big_endian: bool = False) -> None:
        super().__init__()
        self._blob_for = blob_for
        self._big_endian = big_endian
        self._tensors: defaultdict[_StorageView, dict[Blob, Tensor]] = defaultdict(dict)
        # Most tensors' records differ only in their storage's key. The rest is the record's form, and this
        # caches the storage's length and the view for each.
        self._forms: dict[tuple[bytes, ...], tuple[int, _StorageView]] = {}
        self._tensor_count = 0
        # The storages that hold several quantized elements in a byte.
        self._sub_byte: set[Blob] = set()
        self.makers |= {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor_of_dtype,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch._utils._rebuild_parameter": _first_argument,
            "torch._utils._rebuild_parameter_with_state": _first_argument,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first_argument,
            "torch._utils._rebuild_device_tensor_from_numpy": _from_numpy,
            "torch._utils._rebuild_sparse_tensor": _sparse,
            "torch._utils._rebuild_wrapper_subclass": _wrapper_subclass,
            "torch._tensor._rebuild_from_type": self._from_type,
            "torch._tensor._rebuild_from_type_v2": self._from_type,
            "torch.tensor._rebuild_from_type": self._from_type,
            "torch.nn.parameter.Parameter": _first_argument,
            "torch.nn.parameter.UninitializedParameter": _uninitialized,
            "torch.nn.parameter.UninitializedBuffer": _uninitialized,
            "torch.serialization._get_layout": _first_argument,
            "torch.Size": _size,
            **{name: _always_unreadable(reason) for name, reason in _UNREADABLE.items()},
        }

    def shortcut(self, data: bytes, at: int, memo: dict[int, Any]) -> tuple[Any, int] | None:
        """Read an ordinary tensor in one step, if its instructions start at `at`."""
        record = _TENSOR_RECORD.match(data, at)
        if not record or self._blob_for is None:
            return None
        form = record.group("function", "kind", "count", "offset", "shape", "strides")
        parsed = self._forms.get(form) or self._parse_form(form, memo)
        if not parsed:
            return None
        count, view = parsed
        digits, key_length, key_put = record.group("key", "key_length", "key_put")
        if digits:
            if key_length[0] != len(digits):
                return None
            key = digits.decode()
        else:
            key = memo[_memo_index(record["key_get"])]
            if type(key) is not str:
                return None
        if key_put:
            # Another view of this storage will refer to its key.
            memo[_memo_index(key_put)] = key
        return self._tensor_for(self._blob_for(key, count, DTYPES[view.dtype_name]), view), record.end()

    def _parse_form(self, form: tuple[bytes, ...], memo: dict[int, Any]) -> tuple[int, _StorageView] | None:
        """The storage's length and the view, which are cached. None if this is no ordinary tensor."""
        function, kind = (memo[_memo_index(instruction)] for instruction in form[:2])
        count, offset, shape, strides = map(_value_of, form[2:])
        if function != Global("torch._utils._rebuild_tensor_v2") or count < 0:
            return None
        dtype = _dtype_of(kind)
        if len(self._forms) == _MOST_FORMS:
            self._forms.clear()
        self._forms[form] = count, _checked_view(dtype, 0, offset, shape, strides)
        return self._forms[form]

    def persistent(self, identifier: Any) -> Any:
        """The storage that a persistent id names."""
        if identifier[0] == "module":
            # Old files keep a class's source code here.
            return identifier[1]
        if self._blob_for is None:
            return super().persistent(identifier)
        tag, kind, key, _device, count, *view = identifier
        if tag != "storage" or type(count) is not int or count < 0 or type(key) not in (str, int):
            raise ValueError
        dtype = _dtype_of(kind)
        blob = self._blob_for(str(key), count, dtype)
        if kind.name.endswith(("4x2Storage", "2x4Storage")):
            self._sub_byte.add(blob)
        offset = 0
        if view and view[0] is not None:
            # In old files a storage can be a view of another, given as (key, offset, length).
            offset = checked_shape(view[0][1:])[0]
        return _PickledStorage(blob, dtype, offset * dtype.itemsize)

    def _tensor(
        self,
        storage: Any,
        offset: Any,
        shape: Any,
        strides: Any,
        requires_grad: Any = False,
        hooks: Any = None,
        flags: Any = None,
    ) -> Tensor | Unreadable:
        if type(storage) is not _PickledStorage:
            return Unreadable("was written by pickle.dump, not by torch.save. Save it with torch.save.")
        view = _checked_view(storage.dtype, storage.start, offset, shape, strides, flags)
        return self._tensor_for(storage.blob, view)

    def _tensor_for(self, blob: Blob, view: _StorageView) -> Tensor:
        """The tensor for a view of a storage. Equal views of one storage are a tie, and so one object."""
        self._tensor_count += 1
        if self._tensor_count > limits.TENSORS:
            raise PastLimit(limits.TENSORS, "tensors")
        by_blob = self._tensors[view]
        tensor = by_blob.get(blob)
        if tensor is None:
            dtype_name, start, shape, strides, negated, conjugated = view
            tensor = StoredTensor(DTYPES[dtype_name], shape, blob, start, strides, self._big_endian)
            if negated or conjugated:
                tensor = _apply_lazy_flags(tensor, negated, conjugated)
            if 0 not in shape:
                by_blob[blob] = tensor
        return tensor

    def _tensor_of_dtype(self, storage: Any, *arguments: Any) -> Tensor | Unreadable:
        offset, shape, strides, requires_grad, hooks, dtype, *flags = arguments
        name = dtype.name.removeprefix("torch.")
        if name not in DTYPES:
            return Unreadable(f"has the dtype {name}, which is not supported. Save it viewed as uint8.")
        if type(storage) is _PickledStorage:
            storage = _PickledStorage(storage.blob, DTYPES[name], storage.start)
        return self._tensor(storage, offset, shape, strides, requires_grad, hooks, *flags)

    def _quantized(self, storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Unreadable:
        if type(storage) is not _PickledStorage or storage.blob in self._sub_byte:
            return Unreadable(QUANTIZED)
        integers = self._tensor(storage, offset, shape, strides)
        assert isinstance(integers, Tensor)
        return Quantized(_dequantize(integers, rest[0]))

    def _from_type(self, function: Any, kind: Any, arguments: Any, state: Any) -> Any:
        """A tensor with attributes, or of a subclass."""
        if "_rebuild_from_type" in function.name:
            raise ValueError
        if kind.name.startswith("torch.distributed.") and kind.name.endswith((".DTensor", ".ShardedTensor")):
            return distributed_tensor(kind.name, arguments, state)
        tensor = self._call(function, arguments)
        if isinstance(tensor, Tensor | Unreadable):
            return tensor
        return _wrapper_subclass(kind)


def _memo_index(instruction: bytes) -> int:
    """The operand of a _PUT or a _GET."""
    return int.from_bytes(instruction[1:], "little")


@lru_cache(1024)
def _value_of(instructions: bytes) -> Any:
    """The value that an _INTEGER or a _TUPLE pushes."""
    return Unpickler().load(instructions + b".")[0]


def _dtype_of(storage_class: Any) -> DType:
    name = _STORAGE_DTYPES.get(storage_class.name.rpartition(".")[2])
    if name is None:
        raise Malformed(f"it has a storage of the unknown type {storage_class.name!r}")
    return DTYPES[name]


def _checked_view(
    dtype: DType, start: int, offset: Any, shape: Any, strides: Any, flags: Any = None
) -> _StorageView:
    shape, strides = checked_shape(shape), checked_shape(strides)
    if type(offset) is not int or offset < 0 or len(shape) != len(strides):
        raise ValueError
    negated = conjugated = False
    if flags:
        negated = bool(flags.get("neg"))
        conjugated = bool(flags.get("conj"))
    return _StorageView(dtype.name, start + offset * dtype.itemsize, shape, strides, negated, conjugated)


def _size(sizes: Any = ()) -> Any:
    """Stands in for torch.Size. One that is too long to be a tensor's shape is not copied."""
    if len(sizes) > limits.DIMENSIONS:
        return sizes
    return tuple(sizes)


def _first_argument(value: Any = None, *_: Any) -> Any:
    return value


def _from_numpy(array: Any, dtype: Any, *_: Any) -> Any:
    """Stands in for XLA's tensors. Those in bfloat16 were widened to float32, since NumPy lacks bfloat16."""
    if dtype != Global("torch.bfloat16") or array.dtype.name != "float32":
        return array

    def narrowed() -> Iterator[Array]:
        for chunk in array.chunks():
            yield (chunk.view(np.uint32) >> 16).astype(np.uint16)

    return StreamTensor(DTYPES["bfloat16"], array.shape, narrowed)


def _always_unreadable(reason: str) -> Callable[..., Unreadable]:
    return lambda *_: Unreadable(reason)


def _uninitialized(*_: Any) -> Unreadable:
    return Unreadable("belongs to a lazy module that never ran, and has no values. Run it before saving.")


def _wrapper_subclass(kind: Any, *_: Any) -> Unreadable:
    return Unreadable(f"is a {kind.name}, whose values only its own code knows. Save it as a plain tensor.")


def _sparse(layout: Any, parts: Any) -> Inert | Tensor:
    from weightsmith.checkpoints.pickles.torch_sparse import densified

    return densified(layout, parts)


def _apply_lazy_flags(tensor: Tensor, negated: bool, conjugated: bool) -> Tensor:
    """Negate or conjugate a tensor. torch does both lazily, and saves a flag instead of the result."""
    dtype = tensor.dtype
    sign_bit = 1 << (8 * dtype.itemsize - 1)

    def pieces() -> Iterator[Array]:
        for chunk in tensor.chunks():
            if conjugated and dtype.kind == "complex":
                chunk = chunk.conj()
            if negated and dtype.kind != "bool":
                chunk = -chunk if dtype.is_native else chunk ^ sign_bit
            yield chunk

    return StreamTensor(dtype, tensor.shape, pieces)


def _dequantize(integers: Tensor, parameters: Any) -> Tensor:
    """The values of a torch.ao tensor, which has one scale and zero point, or a pair for each channel.

    Parameters that don't fit raise an error that the unpickler reports as a corrupt pickle.
    """
    _scheme, scale, zero_point, *rest = parameters
    scales = _as_tensor(scale)
    zero_points = _as_tensor(zero_point)
    per_channel = bool(rest)
    channels = channel_stride = 1
    if per_channel:
        axis = rest[0]
        channels = integers.shape[axis]
        channel_stride = math.prod(integers.shape[axis % len(integers.shape) + 1 :])
    if scales.size != channels or zero_points.size != channels or not scales.dtype.is_native:
        raise ValueError
    # torch multiplies in the precision of the scales where each channel has one.
    precision = scales.dtype.storage if per_channel else FLOAT32.storage

    def pieces() -> Iterator[Array]:
        factors = scales.array().reshape(-1).astype(precision)
        offsets = zero_points.array().reshape(-1).astype(precision)
        for number, chunk in enumerate(integers.chunks()):
            channel: int | Array = 0
            if per_channel:
                channel = (np.arange(chunk.size) + number * CHUNK) // channel_stride % channels
            yield ((chunk.astype(precision) - offsets[channel]) * factors[channel]).astype(np.float32)

    return StreamTensor(FLOAT32, integers.shape, pieces)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return ArrayTensor(np.array(value, np.float64))
