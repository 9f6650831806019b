"""Stand-ins for the functions with which torch's pickles rebuild their tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.blobs import Blob
from weightsmith.checkpoints.inert import Global, Inert, Unreadable
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.pickles.torch_quantized import quantized
from weightsmith.checkpoints.pickles.torch_records import RECORD, memo_index, value_of
from weightsmith.checkpoints.pickles.unpickle import Unpickler
from weightsmith.checkpoints.views import StoredTensor, checked_shape
from weightsmith.tensors.dtypes import DTYPES, DType
from weightsmith.tensors.tensor import Array, StreamTensor, Tensor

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
_MOST_FORMS = 1024

QUANTIZED = "is packed by torch.ao, and can't be unpacked. Use the checkpoint from before quantizing."
_SHARD = (
    "is one rank's shard of a distributed tensor. Save the full state dict "
    "(get_model_state_dict with full_state_dict=True), or use torch.distributed.checkpoint."
)
_UNREADABLE = {
    "torch._utils._rebuild_meta_tensor_no_storage": (
        "was saved from the meta device, and has no values. Load the weights before saving."
    ),
    "torch._utils._rebuild_nested_tensor": "is a nested tensor. Save it padded, or as separate tensors.",
    "torch.distributed._shard.sharded_tensor.api.ShardedTensor": _SHARD,
}


@dataclass(slots=True, eq=False)
class Storage:
    blob: Blob
    dtype: DType
    # In bytes. Only old files have storages that are views of another.
    start: int = 0


class _View(NamedTuple):
    """Which elements of a storage make up a tensor. `start` is in bytes."""

    dtype_name: str
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    negated: bool
    conjugated: bool


class TorchUnpickler(Unpickler):
    """`blob_for` gives the bytes of a storage, from its key, length and dtype, if there are any."""

    def __init__(self, blob_for: Callable[[str, int, DType], Blob] | None, big_endian: bool = False) -> None:
        super().__init__()
        self._blob_for = blob_for
        self._big_endian = big_endian
        self._tensors: defaultdict[_View, dict[Blob, Tensor]] = defaultdict(dict)
        # Most records differ only in their storage's key. This holds the length and view of each form.
        self._forms: dict[tuple[bytes, ...], tuple[int, _View]] = {}
        self._tensor_count = 0
        # The storages that hold several quantized elements in a byte.
        self._sub_byte: set[Blob] = set()
        self.makers |= {
            "torch._utils._rebuild_tensor": self._tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_tensor_v3": self._tensor_of_dtype,
            "torch._utils._rebuild_qtensor": self._quantized,
            "torch._utils._rebuild_parameter": _first,
            "torch._utils._rebuild_parameter_with_state": _first,
            "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
            "torch._utils._rebuild_device_tensor_from_numpy": _from_numpy,
            "torch._utils._rebuild_sparse_tensor": _sparse,
            "torch._utils._rebuild_wrapper_subclass": _wrapper_subclass,
            "torch._tensor._rebuild_from_type": self._from_type,
            "torch._tensor._rebuild_from_type_v2": self._from_type,
            "torch.tensor._rebuild_from_type": self._from_type,
            "torch.nn.parameter.Parameter": _first,
            "torch.nn.parameter.UninitializedParameter": _uninitialized,
            "torch.nn.parameter.UninitializedBuffer": _uninitialized,
            "torch.serialization._get_layout": _first,
            "torch.Size": checked_size,
            **{name: _always_unreadable(reason) for name, reason in _UNREADABLE.items()},
        }

    def shortcut(self, data: bytes, at: int, memo: dict[int, Any]) -> tuple[Any, int] | None:
        record = RECORD.match(data, at)
        if not record or self._blob_for is None:
            return None
        digits, key_length, key_put = record.group("key", "key_length", "key_put")
        form = record.group("function", "kind", "count", "offset", "shape", "strides")
        known = self._forms.get(form) or self._learn(form, memo)
        if not known or (digits and key_length[0] != len(digits)):
            return None
        count, view = known
        key = digits.decode() if digits else memo[memo_index(record["key_get"])]
        if type(key) is not str:
            return None
        if key_put:
            # Another view of this storage will refer to its key.
            memo[memo_index(key_put)] = key
        return self._viewed(self._blob_for(key, count, DTYPES[view.dtype_name]), view), record.end()

    def _learn(self, form: tuple[bytes, ...], memo: dict[int, Any]) -> tuple[int, _View] | None:
        function, kind = (memo[memo_index(each)] for each in form[:2])
        count, offset, shape, strides = map(value_of, form[2:])
        if function != Global("torch._utils._rebuild_tensor_v2") or count < 0:
            return None
        dtype = _dtype_of(kind)
        if len(self._forms) == _MOST_FORMS:
            self._forms.clear()
        self._forms[form] = count, _view(dtype, 0, offset, shape, strides)
        return self._forms[form]

    def persistent(self, identifier: Any) -> Any:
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
        start = checked_shape(view[0][1:])[0] if view and view[0] is not None else 0
        return Storage(blob, dtype, start * dtype.itemsize)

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
        if type(storage) is not Storage:
            return Unreadable("was written by pickle.dump, not by torch.save. Save it with torch.save.")
        return self._viewed(storage.blob, _view(storage.dtype, storage.start, offset, shape, strides, flags))

    def _viewed(self, blob: Blob, view: _View) -> Tensor:
        """Equal views of one storage are a tie, and so one object."""
        self._tensor_count += 1
        if self._tensor_count > limits.TENSORS:
            raise PastLimit(limits.TENSORS, "tensors")
        alike = self._tensors[view]
        if (tensor := alike.get(blob)) is None:
            dtype_name, start, shape, strides, negated, conjugated = view
            tensor = StoredTensor(DTYPES[dtype_name], shape, blob, start, strides, self._big_endian)
            if negated or conjugated:
                tensor = _resolved(tensor, negated, conjugated)
            if 0 not in shape:
                alike[blob] = tensor
        return tensor

    def _tensor_of_dtype(self, storage: Any, *arguments: Any) -> Tensor | Unreadable:
        offset, shape, strides, requires_grad, hooks, dtype, *flags = arguments
        name = dtype.name.removeprefix("torch.")
        if name not in DTYPES:
            return Unreadable(f"has the dtype {name}, which is not supported. Save it viewed as uint8.")
        if type(storage) is Storage:
            storage = Storage(storage.blob, DTYPES[name], storage.start)
        return self._tensor(storage, offset, shape, strides, requires_grad, hooks, *flags)

    def _quantized(self, storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Unreadable:
        if type(storage) is not Storage or storage.blob in self._sub_byte:
            return Unreadable(QUANTIZED)
        integers = self._tensor(storage, offset, shape, strides)
        assert isinstance(integers, Tensor)
        return quantized(integers, rest[0])

    def _from_type(self, function: Any, kind: Any, arguments: Any, state: Any) -> Any:
        """A tensor with attributes, or of a subclass."""
        if "_rebuild_from_type" in function.name:
            raise ValueError
        made = self._call(function, arguments)
        if isinstance(made, Tensor | Unreadable):
            return made
        return _wrapper_subclass(kind)


def _dtype_of(kind: Any) -> DType:
    if (name := _STORAGE_DTYPES.get(kind.name.rpartition(".")[2])) is None:
        raise Malformed(f"it has a storage of the unknown type {kind.name!r}")
    return DTYPES[name]


def _view(dtype: DType, start: int, offset: Any, shape: Any, strides: Any, flags: Any = None) -> _View:
    shape, strides = checked_shape(shape), checked_shape(strides)
    if type(offset) is not int or offset < 0 or len(shape) != len(strides):
        raise ValueError
    negated, conjugated = (bool(flags.get("neg")), bool(flags.get("conj"))) if flags else (False, False)
    return _View(dtype.name, start + offset * dtype.itemsize, shape, strides, negated, conjugated)


def checked_size(sizes: Any = ()) -> Any:
    """A torch.Size, which need not be a tensor's."""
    return tuple(sizes) if len(sizes) <= limits.DIMENSIONS else sizes


def _first(value: Any = None, *_: Any) -> Any:
    return value


def _from_numpy(array: Any, dtype: Any, *_: Any) -> Any:
    """XLA's tensors. Those in bfloat16 were widened to float32, which NumPy has."""
    if dtype == Global("torch.bfloat16") and array.dtype.name == "float32":
        return StreamTensor(
            DTYPES["bfloat16"],
            array.shape,
            lambda: ((chunk.view(np.uint32) >> 16).astype(np.uint16) for chunk in array.chunks()),
        )
    return array


def _always_unreadable(reason: str) -> Callable[..., Unreadable]:
    return lambda *_: Unreadable(reason)


def _uninitialized(*_: Any) -> Unreadable:
    return Unreadable("belongs to a lazy module that never ran, and has no values. Run it before saving.")


def _wrapper_subclass(kind: Any, *_: Any) -> Unreadable:
    if kind.name.endswith(".DTensor"):
        return Unreadable(_SHARD)
    return Unreadable(f"is a {kind.name}, whose values only its own code knows. Save it as a plain tensor.")


def _sparse(layout: Any, parts: Any) -> Inert | Tensor:
    from weightsmith.checkpoints.pickles.torch_sparse import densified

    return densified(layout, parts)


def _resolved(tensor: Tensor, negated: bool, conjugated: bool) -> Tensor:
    """torch negates and conjugates lazily, and saves the flag instead of the result."""
    dtype = tensor.dtype

    def pieces() -> Iterator[Array]:
        for chunk in tensor.chunks():
            if conjugated and dtype.kind == "complex":
                chunk = chunk.conj()
            if negated and dtype.kind != "bool":
                chunk = -chunk if dtype.is_native else chunk ^ (1 << 8 * dtype.itemsize - 1)
            yield chunk

    return StreamTensor(dtype, tensor.shape, pieces)
