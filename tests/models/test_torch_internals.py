"""Each private name of torch that models/ uses. A failure here names what a new torch has moved."""

import importlib.util

import pytest
import torch

from tests.checks.models import staged
from weightsmith.errors import WeightsmithError
from weightsmith.models import torch_internals
from weightsmith.models.analysis import control_flow


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.jit, "_get_trace_graph"),
        (torch.utils._python_dispatch, "TorchDispatchMode"),
        (torch.utils._pytree, "tree_map_only"),
        (torch._C, "_dispatch_has_kernel_for_dispatch_key"),
        (torch._C, "DisableTorchFunction"),
        (torch._C, "_is_tracing"),
        (torch._C, "_set_sdp_use_math"),
        (torch._C, "_jit_get_emit_hooks"),
        (torch._C, "_jit_set_emit_hooks"),
        (torch.nn.utils.parametrizations, "_WeightNorm"),
        (torch.nn.utils.parametrizations, "_SpectralNorm"),
        (torch._C._nn, "_parse_to"),
        (torch.cuda, "_lazy_init"),
        (torch.cuda.amp.common, "amp_definitely_not_available"),
        (torch._C, "DisableTorchFunctionSubclass"),
    ],
)
def test_a_missing_name_fails_the_import(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    spec = importlib.util.spec_from_file_location("copy_of_internals", torch_internals.__file__)
    with pytest.raises(WeightsmithError, match=rf"can't work with torch .*: it has no torch.*\.{name}\."):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it has no way to skip the import")
def test_torch_asks_a_mode_whether_to_import_its_compiler():
    assert torch.utils._python_dispatch.TorchDispatchMode._should_skip_dynamo()


def test_version_counts_changes_and_base_finds_the_viewed_tensor():
    tensor = torch.zeros(4)
    before = torch_internals.change_count(tensor)
    tensor[:2].add_(1)
    assert torch_internals.change_count(tensor) > before
    assert torch_internals.base_of(tensor[:2]) is tensor and torch_internals.base_of(tensor) is None


def test_a_dispatch_mode_sees_kernels_with_their_schema():
    seen = []

    class Mode(torch_internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append([argument.name for argument in torch_internals.schema_of(func).arguments])
            return func(*args, **(kwargs or {}))

    ones = torch.ones(2)
    with Mode():
        ones + ones
    assert seen == [["self", "other", "alpha"]]


def test_tree_map_only_reaches_nested_tensors():
    assert torch_internals.map_leaves(torch.Tensor, int, {"a": (torch.tensor(2), "b")}) == {"a": (2, "b")}


def test_a_compiled_module_is_an_optimized_module_with_an_orig_mod(monkeypatch):
    module = torch.nn.Linear(1, 1)
    compiled = torch.compile(module, backend="eager")
    assert torch_internals.uncompiled(compiled) is module and torch_internals.uncompiled(module) is module
    monkeypatch.delattr(torch._dynamo, "OptimizedModule")
    with pytest.raises(WeightsmithError, match=r"it has no torch\._dynamo\.OptimizedModule"):
        torch_internals.uncompiled(compiled)


def test_a_state_dict_has_the_modules_versions_as_its_metadata():
    assert torch.nn.BatchNorm1d(1).state_dict()._metadata == {"": {"version": 2}}


def test_a_tracer_that_has_changed_fails_the_check(tmp_path, monkeypatch):
    def changed(module):
        pytest.fail("it takes no inputs any more")

    monkeypatch.setattr(torch_internals, "_get_trace_graph", changed)
    control_flow._require_working_torch.cache_clear()
    with pytest.raises(
        WeightsmithError, match=r"can't work with torch .* tracing a model to find its branches"
    ):
        staged(tmp_path, "Plain", {"format": "torchscript"}).check()


def test_a_model_that_cannot_be_watched_gets_a_warning(tmp_path, monkeypatch):
    def handle(self, call):
        if call.name == "linear" and call.args[0].shape != (1, 1):
            raise RuntimeError("not under a mode")
        return watched(self, call)

    watched = control_flow.ControlFlowObserver.handle
    monkeypatch.setattr(control_flow.ControlFlowObserver, "handle", handle)
    assert "RuntimeError" in staged(tmp_path, "Plain", {"format": "torchscript"}).warnings()["not-observed"]
