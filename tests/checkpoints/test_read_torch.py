import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoints.oracle import (
    adam_state,
    assert_same,
    flip_bit_in,
    network,
    raw,
    refusal,
    rezipped,
    saved,
    weights_of,
)
from weightsmith.checkpoints import views
from weightsmith.checkpoints.blobs import SourceFile
from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.dtypes import DTYPES
from weightsmith.tensors.tensor import CHUNK
from weightsmith.threads import parallel_map

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["zip", "legacy", "deflated"])
def save(request, tmp_path):
    def write(tree, **options):
        path = saved(tmp_path / "model.tar", tree, request.param == "legacy", **options)
        if request.param == "deflated":
            return rezipped(path, tmp_path / "again.zip", compression=zipfile.ZIP_DEFLATED)
        return path

    return write


@pytest.fixture
def bytes_read(monkeypatch):
    lengths, read = [], SourceFile.read

    def counting(file, stream, start, length):
        lengths.append(length)
        return read(file, stream, start, length)

    monkeypatch.setattr(SourceFile, "read", counting)
    return lengths


def random_bits(count, name):
    generator = torch.Generator().manual_seed(count)
    size = (count * DTYPES[name].itemsize,)
    data = torch.randint(2 if name == "bool" else 256, size, dtype=torch.uint8, generator=generator)
    return data.view(getattr(torch, name))


def test_every_dtype(save):
    state = {name: random_bits(12, name).reshape(3, 4) for name in DTYPES}
    assert_same(weights_of(save(state)), state)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_pickle_protocol(save, protocol):
    model = network()
    path = save({"model": model, "seen": {1, 2}, "array": np.arange(3)}, pickle_protocol=protocol)
    assert_same(weights_of(path), model.state_dict())


def test_views_parameters_and_subclasses(save):
    base = torch.randn(700, 900)
    tagged = torch.ones(2)
    tagged.note = "text"
    parameter = torch.nn.Parameter(torch.ones(3))
    parameter.lr_scale = 2
    state = {
        "whole": base,
        "transposed": base.t(),
        "rows": base[3:500],
        "columns": base[:, 5:800:2],
        "one": base[4, 4],
        "diagonal": base.diagonal(),
        "expanded": base[0].expand(400, 900),
        "windows": base[0].unfold(0, 5, 2),
        "channels_last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "empty": torch.ones(0, 3),
        "parameter": torch.nn.Parameter(torch.ones(3)),
        "parameter with attributes": parameter,
        "tensor with attributes": tagged,
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "negative": torch.randn(3, dtype=torch.complex64).conj().imag,
        "negative bfloat16": torch.randn(3).bfloat16()._neg_view(),
    }
    assert_same(weights_of(save(state)), state)


@st.composite
def strided_views(draw):
    shape = draw(st.lists(st.integers(1, 7), max_size=4))
    dtype = draw(st.sampled_from(["float32", "bfloat16", "uint8", "complex128"]))
    if draw(st.booleans()):
        base = random_bits(int(np.prod(shape)), dtype).reshape(shape)
        return base.permute(draw(st.permutations(range(len(shape)))))
    strides = [draw(st.integers(0, 40)) for _ in shape]
    return random_bits(1000, dtype).as_strided(shape, strides, draw(st.integers(0, 20)))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    view=strided_views(),
    block=st.sampled_from([16, 48, 160, 1 << 20]),
    window=st.sampled_from([16, 100, 4096]),
)
def test_any_view_at_any_block_size(tmp_path_factory, view, block, window):
    path = saved(tmp_path_factory.getbasetemp() / "view.pt", {"view": view})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(views, "BLOCK", block)
        patch.setattr(views, "WINDOW", window)
        patch.setattr(views, "MOST_PASSES", 2)
        assert_same(weights_of(path), {"view": view})


def test_a_large_transposed_view_is_read_a_fixed_number_of_times(tmp_path, monkeypatch, bytes_read):
    monkeypatch.setattr(views, "BLOCK", 1 << 16)
    state = {"weight": torch.randn(1024, 1024).t()}
    assert_same(weights_of(saved(tmp_path / "a.pt", state)), state)
    assert sum(bytes_read) < 2.1 * state["weight"].nbytes
    assert max(bytes_read) <= views.WINDOW


def test_only_identical_views_are_ties(save):
    base, empty = torch.ones(4, 4), torch.ones(0)
    weights = weights_of(
        save(
            {
                "a": base,
                "b": base.detach(),
                "t": base.t(),
                "c": base.clone(),
                "s": base[:2],
                "e": empty,
                "f": empty,
            }
        )
    )
    assert [names for names in weights.names_by_tensor().values() if len(names) > 1] == [["a", "b"]]


@pytest.mark.parametrize(
    "sparsify",
    [
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse(1),
        lambda x: x.bfloat16().to_sparse(),
        lambda x: (x * 0).to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to_sparse_csc(),
        lambda x: x.to_sparse_bsr((2, 3)),
        lambda x: x.to_sparse_bsc((3, 2)),
        lambda x: torch.stack([x, x.flip(0)]).to_sparse_csr(),
        lambda x: x.reshape(6, 6, -1).to_sparse_csr(dense_dim=1),
        lambda x: torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 4.0], (CHUNK + 5,)),
        lambda x: torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 4.0], (3,), dtype=torch.bfloat16),
    ],
)
def test_sparse_layouts_read_as_dense(tmp_path, sparsify):
    state = {"weight": sparsify(torch.randn(6, 12, generator=torch.Generator().manual_seed(0)).relu())}
    assert_same(weights_of(saved(tmp_path / "a.pt", state)), state)


def test_sparse_indices_outside_the_tensor(tmp_path):
    wrong = torch.sparse_coo_tensor([[7]], [1.0], (3,), check_invariants=False)
    assert "indices of a sparse tensor" in refusal(saved(tmp_path / "a.pt", {"weight": wrong}))


def test_zip64_from_another_tool(tmp_path, monkeypatch):
    state = network().state_dict()
    path = saved(tmp_path / "a.pt", state)
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 4)
        patch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 2)
        again = rezipped(path, tmp_path / "b.pt")
    assert_same(weights_of(again), state)


def test_a_folder_zipped_again_on_a_mac(tmp_path):
    state = network().state_dict()
    path = rezipped(saved(tmp_path / "a.pt", state), tmp_path / "b.zip", compression=zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("a/", "")
        archive.writestr("__MACOSX/a/data.pkl", "litter")
    assert_same(weights_of(path), state)


def test_big_endian_files(tmp_path):
    def swapped(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "u4").byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    state = {"a": torch.randn(3, 4).t(), "b": torch.randn(3, dtype=torch.complex64)}
    path = rezipped(saved(tmp_path / "a.pt", state), tmp_path / "b.pt", swapped)
    assert_same(weights_of(path), state)


def test_files_saved_without_crcs(tmp_path):
    state = network().state_dict()
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(tmp_path / "a.pt", state)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(weights_of(path), state)


def test_a_legacy_pickle_longer_than_the_first_read(tmp_path):
    state = network().state_dict()
    assert_same(
        weights_of(saved(tmp_path / "a.pt", {"log": "é" * 2**20, "model": state}, legacy=True)), state
    )


def test_python_2_strings_cuda_tags_and_storage_views(tmp_path):
    def tensor(view, size):
        storage = b"(U\x07storagectorch.cuda\nFloatStorage\nU\x011U\x06cuda:0K\x04" + view + b"tQ"
        return b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x00K" + bytes([size]) + b"\x85K\x01\x85tR"

    pairs = b"]((U\x03w\xc3\xa9" + tensor(b"N", 4) + b"l(U\x01v" + tensor(b"(U\x012K\x01K\x02t", 2) + b"le"
    header = b"".join(pickle.dumps(each, 2) for each in (0x1950A86A20F9469CFC6C, 1001, {}))
    body = b"\x80\x02ccollections\nOrderedDict\n" + pairs + b"\x85R." + pickle.dumps(["1"], 2)
    values = torch.arange(4.0)
    (tmp_path / "old.th").write_bytes(header + body + (4).to_bytes(8, "little") + raw(values))
    assert_same(weights_of(tmp_path / "old.th"), {"wé": values, "v": values[1:3]})


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:5], lambda x: x[2:], lambda x: x.t()])
def test_a_flipped_bit_fails_the_crc_of_any_view(tmp_path, view):
    base = torch.randn(40, 30)
    path = flip_bit_in(saved(tmp_path / "a.pt", {"weight": view(base)}), raw(base))
    assert "fails its CRC check" in refusal(path)


def test_a_bad_crc_is_raised_before_the_last_chunk(tmp_path):
    base = torch.randn(CHUNK + 1)
    chunks = weights_of(flip_bit_in(saved(tmp_path / "a.pt", {"weight": base}), raw(base)))["weight"].chunks()
    next(chunks)
    with pytest.raises(WeightsmithError, match="CRC"):
        next(chunks)


def test_a_flipped_bit_in_the_pickle(tmp_path):
    assert "CRC" in refusal(flip_bit_in(saved(tmp_path / "a.pt", {"weight": torch.ones(1)}), b"weight"))


def test_a_flipped_bit_in_a_compressed_storage(tmp_path):
    path = saved(tmp_path / "a.pt", {"weight": torch.randn(5000)})
    path = rezipped(path, tmp_path / "b.pt", compression=zipfile.ZIP_DEFLATED)
    assert "corrupt" in refusal(flip_bit_in(path, path.read_bytes()[8000:8016]))


def test_many_views_of_one_storage_read_it_about_twice(save, bytes_read):
    state = {f"layer{index}.weight": part for index, part in enumerate(torch.randn(200, 500))}
    weights = weights_of(save(state))
    bytes_read.clear()
    arrays = parallel_map(lambda tensor: tensor.array(), weights.values(), threads=4)
    assert [array.tobytes() for array in arrays] == [raw(part) for part in state.values()]
    assert sum(bytes_read) < 2.1 * 200 * 500 * 4


def test_readers_that_take_turns_in_distant_parts_of_a_file_read_it_once(tmp_path, bytes_read):
    parts = torch.randn(400, 500)
    weights = weights_of(saved(tmp_path / "a.pt", {str(n): parts[n] for n in range(400)}, legacy=True))
    bytes_read.clear()
    for step in range(100):
        for index in range(step, 400, 100):
            assert weights[str(index)].array().tobytes() == raw(parts[index])
    assert sum(bytes_read) < 2 * parts.nbytes


def test_optimizer_state_is_never_read(tmp_path):
    model = network()
    optimizer = adam_state(model)
    path = saved(tmp_path / "a.pt", {"model": model.state_dict(), "optimizer": optimizer})
    assert_same(weights_of(flip_bit_in(path, raw(optimizer["state"][0]["exp_avg"]))), model.state_dict())


@pytest.mark.skipif(os.name == "nt", reason="counts file descriptors")
def test_no_file_stays_open(tmp_path):
    path = saved(tmp_path / "a.pt", {"weight": torch.ones(CHUNK + 1)})
    before = psutil.Process().num_fds()
    tensors = [weights_of(path)["weight"] for _ in range(50)]
    for tensor in tensors:
        next(tensor.chunks())
    assert psutil.Process().num_fds() <= before


def test_a_file_that_changes_or_goes_after_opening(tmp_path):
    path = saved(tmp_path / "a.pt", {"weight": torch.ones(9)}, legacy=True)
    tensor = weights_of(path)["weight"]
    saved(path, {"other": torch.zeros(900)}, legacy=True)
    with pytest.raises(WeightsmithError, match="changed while it was being read"):
        tensor.array()
    path.unlink()
    with pytest.raises(WeightsmithError, match="can't be read: No such file"):
        tensor.array()


def test_a_file_truncated_between_two_chunks(tmp_path):
    path = saved(tmp_path / "a.pt", {"weight": torch.ones(2 * CHUNK)})
    chunks = weights_of(path)["weight"].chunks()
    next(chunks)
    os.truncate(path, 5 * CHUNK)
    with pytest.raises(WeightsmithError, match="truncated while"):
        next(chunks)


needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch scripts no models"
)


@needs_torchscript
@pytest.mark.parametrize(
    "compile_module", [lambda m: torch.jit.script(m), lambda m: torch.jit.trace(m, torch.ones(1, 2, 6, 6))]
)
def test_torchscript_gives_its_state_dict(tmp_path, compile_module):
    model = torch.nn.Sequential(network()).eval()
    model[0].not_a_buffer = torch.ones(2)
    compile_module(model).save(tmp_path / "a.pt")
    assert open_checkpoint(tmp_path / "a.pt").container == "torchscript"
    assert_same(weights_of(tmp_path / "a.pt"), torch.jit.load(tmp_path / "a.pt").state_dict())


@needs_torchscript
def test_frozen_torchscript_is_refused(tmp_path):
    torch.jit.freeze(torch.jit.script(network().eval())).save(tmp_path / "a.pt")
    assert "torch.jit.freeze" in refusal(tmp_path / "a.pt")


class LeavesATrace:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_imported_or_run(tmp_path):
    trace = tmp_path / "trace"
    path = saved(tmp_path / "a.pt", {"model": network(), "hook": LeavesATrace(trace)})
    program = (
        "import sys; from weightsmith.cli.main import main\n"
        "assert main(['inspect', '--stats', sys.argv[1]]) == 0 and 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert f"{os.name}.mkdir" in done.stdout
    assert not trace.exists()


def test_many_small_tensors_are_read_with_few_openings(tmp_path, monkeypatch):
    state = {f"{n}.weight": torch.randn(n % 97) for n in range(1500)}
    # The old layout orders its storages by their addresses in memory, so its openings are not counted.
    assert_same(weights_of(saved(tmp_path / "old.pt", state, legacy=True)), state)
    weights, opened = weights_of(saved(tmp_path / "a.pt", state)), []
    monkeypatch.setattr(SourceFile, "open", lambda self, real=SourceFile.open: opened.append(1) or real(self))
    assert_same(weights, state)
    assert len(opened) < len(state) / 20


def test_a_small_tensor_that_was_read_ahead_is_held_to_its_crc(tmp_path):
    state = {f"{n}.weight": torch.randn(16) for n in range(50)}
    assert "fails its CRC check" in refusal(
        flip_bit_in(saved(tmp_path / "a.pt", state), raw(state["30.weight"]))
    )
