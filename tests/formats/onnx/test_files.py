"""Loading and saving with the weights left on disk gives what onnx's own reader and writer give."""

import os
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from weightsmith.errors import CheckError
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.runtime import Runtime


def returning(arrays):
    weights = [numpy_helper.from_array(array, f"w{n}") for n, array in enumerate(arrays)]
    nodes = [helper.make_node("Identity", [each.name], [f"y{each.name}"]) for each in weights]
    outputs = [helper.make_tensor_value_info(f"y{each.name}", each.data_type, each.dims) for each in weights]
    return helper.make_model(helper.make_graph(nodes, "graph", [], outputs, weights))


@pytest.mark.parametrize("seed", range(8))
def test_the_bytes_are_protobufs(tmp_path, seed):
    draw = np.random.default_rng(seed)
    sizes = draw.choice([0, 1, 127, 16383, 16384, 65535, 65536, 600_000], 6)
    arrays = [draw.integers(99, size=size).astype(draw.choice(["f4", "f2", "i1", "i8"])) for size in sizes]
    model = returning(arrays)
    model.graph.initializer[0].doc_string = "It follows the data."
    model.graph.initializer.append(
        helper.make_tensor("typed", onnx.TensorProto.FLOAT, [20_000], [1] * 20_000)
    )
    onnx.save(model, tmp_path / "real.onnx")
    # As in a download cache, or a backup.
    os.link(tmp_path / "real.onnx", tmp_path / "second name")
    (tmp_path / "old.onnx").symlink_to("real.onnx")

    loaded = files.load(tmp_path / "old.onnx")
    for array, (_, tensor) in zip(arrays, files.initializers(loaded), strict=False):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    files.save(loaded, tmp_path / "new.onnx")
    assert (tmp_path / "new.onnx").read_bytes() == ir.to_proto(ir.from_proto(model)).SerializeToString()


def test_a_copy_holds_no_weights_in_memory(tmp_path):
    onnx.save(returning([np.ones(1 << 20, np.float32)] * 8), tmp_path / "old.onnx")
    tracemalloc.start()
    try:
        files.save(files.load(tmp_path / "old.onnx"), tmp_path / "new.onnx")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20 < (tmp_path / "new.onnx").stat().st_size


def test_a_damaged_file_is_refused(tmp_path):
    model, path = returning([np.ones(50_000, np.float32)]), tmp_path / "model.onnx"
    path.write_bytes(model.SerializeToString()[:100_000])
    with pytest.raises(DecodeError):
        files.load(path)
    model.graph.initializer[0].raw_data = bytes(199_996)
    onnx.save(model, path)
    with pytest.raises(CheckError, match="the bytes of 'w0' don't fit its shape"):
        Runtime().check_validity(path)
