"""Each private name of torch.export and torch.jit that an export relies on still does what we need."""

import io
import sys
import zipfile

import pytest
import torch
from torch import nn

from weightsmith.errors import WeightsmithError
from weightsmith.formats.runtime import export_internals
from weightsmith.formats.torchscript import jit_internals

LSTM = torch.ops.aten.lstm.input
has_patches = pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases may lack the module")


class Even(nn.Module):
    def forward(self, x):
        return x.reshape(-1, 2) if x.shape[0] % 2 == 0 else x


class TwoMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(2, 2)
        self.register_buffer("scale", torch.ones(1))

    def forward(self, *anything):
        """TorchScript can't compile this signature."""

    def infer(self, x):
        return self.rnn(x)[0] * self.scale


def test_guards_code_is_what_the_loaded_program_enforces():
    program = torch.export.export(Even(), (torch.ones(8),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    guards = export_internals.guards_of(program)
    assert any("% 2" in guard for guard in guards)
    program.module()(torch.ones(8))
    guards.append("L['x'].size()[0] != 8")
    with pytest.raises(AssertionError, match="Guard failed"):
        program.module()(torch.ones(8))


@has_patches
def test_register_rnn_while_loop_decomposition_is_fake_op_dk_and_dispatch_cache():
    were_fake = []

    def decomposition(sequence, *arguments):
        were_fake.append(export_internals.is_fake(sequence))
        return export_internals.call_native_kernel(LSTM, sequence, *arguments)

    def export():
        were_fake.clear()
        torch.export.export(nn.LSTM(2, 2), (torch.ones(3, 1, 2),))

    # The exports before and after show that `_dispatch_cache` keeps no stale kernel.
    export()
    with export_internals.with_decomposition(LSTM, decomposition):
        export()
    assert any(were_fake)
    export()
    assert were_fake == []
    assert not export_internals.is_fake(torch.ones(1))


@has_patches
def test_a_missing_patches_module_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.export._patches", None)
    with (
        pytest.raises(WeightsmithError, match=r"it has no torch\.export\._patches"),
        export_internals.with_decomposition(LSTM, print),
    ):
        pass


def test_call_prepare_scriptable_func_runs_the_hook():
    replacement = nn.ReLU()

    class Replaced(nn.Module):
        def __prepare_scriptable__(self):
            return replacement

    assert jit_internals.prepared_for_scripting(Replaced()) is replacement


def test_jit_recursive_compiles_only_the_named_method():
    model, x = TwoMethods(), torch.ones(3, 1, 2)
    assert torch.equal(jit_internals.compile_methods(model, "infer").infer(x), model.infer(x))


def test_the_native_module_lists_parameters_buffers_and_flat_weights():
    model = TwoMethods()
    native = jit_internals.native_module(jit_internals.compile_methods(model, "infer"))
    assert jit_internals.is_native_module(native.getattr("rnn"))
    names = {name for _, name, _ in jit_internals.tensor_attributes(native)}
    assert names == {"scale", "_flat_weights", *dict(model.rnn.named_parameters())}


def test_pytorch_file_writer_aligns_its_members():
    file = io.BytesIO()
    writer = jit_internals.archive_writer(file)
    writer.write_record("data/0", b"weights", 7)
    writer.write_end_of_file()
    assert zipfile.ZipFile(file).read("archive/data/0") == b"weights"
    assert file.getvalue().index(b"weights") % 64 == 0


def test_the_reader_and_the_viewer_of_pt2_know_the_same_dtypes_as_torch():
    from torch._export.serde.serialize import _TORCH_TO_SERIALIZE_DTYPE

    from weightsmith.checkpoints.readers.torch import _PT2_DTYPES
    from weightsmith.formats.pt2 import _DTYPES
    from weightsmith.tensors.dtypes import DTYPES

    names = {
        int(code): str(dtype).removeprefix("torch.") for dtype, code in _TORCH_TO_SERIALIZE_DTYPE.items()
    }
    assert _DTYPES == _PT2_DTYPES
    assert {code: name for code, name in names.items() if name in DTYPES}.items() <= _DTYPES.items()
