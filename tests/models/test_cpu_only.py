"""Code that is written for a GPU, held to the same code written for the CPU."""

import io
import subprocess
import sys
import warnings

import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn

from tests.checks.models import staged
from tests.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.models.cpu_only import cpu_only, needs_rewriting
from weightsmith.models.targets import user_code

pytestmark = pytest.mark.filterwarnings("ignore")


def default_device():
    with torch.device("cuda"):
        return torch.ones(2)


def default_type():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    return torch.ones(2)


def with_streams():
    torch.cuda.set_device(0)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
        ones = torch.ones(2, device=torch.cuda.current_device())
    end.record()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.manual_seed(0)
    assert start.elapsed_time(end) >= 0
    return ones


def in_autocast():
    with torch.autocast("cuda"), torch.cuda.amp.autocast():
        return torch.eye(2) @ torch.ones(2)


def in_autocast_for_any_device():
    ones = torch.ones(2)
    with torch.autocast(device_type="cuda" if torch.cuda.is_available() else "cpu"):
        ones = torch.eye(2) @ ones
    with torch.amp.autocast(ones.device.type):
        return torch.eye(2) @ ones


def with_a_gpus_attention():
    ones = torch.ones(1, 1, 2, 2)
    with torch.backends.cuda.sdp_kernel(enable_flash=False, enable_math=False):
        ones = nn.functional.scaled_dot_product_attention(ones, ones, ones)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.CUDNN_ATTENTION):
        return nn.functional.scaled_dot_product_attention(ones, ones, ones)[0, 0, 0]


def with_generator():
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator) and isinstance(torch.default_generator, torch.Generator)
    return torch.rand(2, generator=generator, device="cuda").ceil()


def insisting():
    assert torch.cuda.is_available(), "no GPU"
    if not torch.cuda.is_available():
        raise SystemExit("no GPU")
    if torch.cuda.is_available():
        raise ImportError("no extension")
    return torch.ones(2, device="cuda")


def loaded(map_location):
    file = io.BytesIO()
    torch.save(torch.ones(2), file)
    file.seek(0)
    return torch.load(file, map_location=map_location)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).cuda(1, non_blocking=True),
        lambda: torch.ones(2).to("cuda:0"),
        lambda: torch.ones(2).to(0),
        lambda: torch.ones(2).to("mps"),
        lambda: torch.ones(2).double().to(torch.device("cuda", 1), torch.float32),
        lambda: torch.ones(2).to(device="cuda"),
        lambda: torch.tensor([1.0, 1.0], device=torch.device(type="cuda")),
        lambda: torch.zeros(1).new_ones(2, device="cuda"),
        lambda: torch.cuda.FloatTensor([1, 1]),
        lambda: torch.ones(2).double().type(torch.cuda.FloatTensor),
        lambda: torch.ones(2).double().type("torch.cuda.FloatTensor"),
        lambda: torch.ones(2, pin_memory=True).pin_memory(),
        lambda: nn.LayerNorm(2, device="cuda").cuda().to("cuda").to(device=0).weight,
        lambda: nn.DataParallel(nn.LayerNorm(2), device_ids=[0, 1]).cuda().module.weight,
        lambda: next(iter(torch.utils.data.DataLoader(torch.ones(2), 2, pin_memory=True))),
        lambda: loaded("cuda:0"),
        lambda: loaded(torch.device("cuda")),
        lambda: loaded(lambda storage, location: storage.cuda(0)),
        default_device,
        default_type,
        insisting,
        with_streams,
        in_autocast,
        in_autocast_for_any_device,
        with_a_gpus_attention,
        with_generator,
    ],
)
def test_what_asks_for_a_gpu_gets_the_cpu(make):
    with cpu_only():
        tensor = make()
    torch.testing.assert_close(tensor, torch.ones(2))


def test_autocast_that_is_meant_for_the_cpu_stays():
    eye = torch.eye(2)
    with cpu_only():
        with torch.autocast("cpu"), torch.autocast(eye.device.type):
            assert (eye @ eye).dtype == torch.bfloat16
        with torch.autocast(eye.device.type, dtype=torch.bfloat16):
            assert (eye @ eye).dtype == torch.bfloat16


@pytest.mark.slow
def test_autocast_can_still_be_scripted(tmp_path):
    # In a new process, since TorchScript compiles the class only once.
    (tmp_path / "script.py").write_text(
        "import torch\n"
        "from weightsmith.models.cpu_only import cpu_only\n"
        "def square(x):\n"
        "    with torch.autocast('cuda', enabled=False):\n"
        "        return x @ x\n"
        "with cpu_only():\n"
        "    assert torch.jit.script(square)(torch.eye(2)).equal(torch.eye(2))\n"
    )
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True)


def test_dividing_by_the_number_of_gpus_gets_the_hint():
    with pytest.raises(WeightsmithError, match="need a real GPU"), cpu_only(), user_code("choosing"):
        _ = 0 % torch.cuda.device_count()


def test_safetensors_loads_onto_the_cpu(tmp_path):
    safetensors.torch.save_file({"a": torch.ones(2)}, tmp_path / "a.safetensors")
    with cpu_only():
        assert safetensors.torch.load_file(tmp_path / "a.safetensors", device="cuda")["a"].is_cpu


def test_the_machines_gpu_is_hidden_only_in_the_block(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    before = dict(vars(torch.cuda)), torch.Generator
    with cpu_only():
        torch.get_device_module("cuda:7")
        with cpu_only():
            from torch.cuda import is_available
        assert not (is_available() or torch.cuda.device_count() or torch.backends.mps.is_available())
    assert is_available() and (dict(vars(torch.cuda)), torch.Generator) == before
    assert torch.device("cuda").type == "cuda" and torch.get_device_module("cuda:7") is torch.cuda


def test_it_knows_whether_a_call_has_needed_it():
    assert needs_rewriting(cpu_only()(lambda: torch.ones(1).cuda()))
    assert not needs_rewriting(cpu_only()(lambda: torch.ones(1, device="cpu").to("cpu").sum(0)))


class Ordinary(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gru = nn.Sequential(nn.BatchNorm1d(8), nn.ReLU()), nn.GRU(8, 4)

    def forward(self, x):
        y = self.gru(self.first(x))[0] + torch.arange(x.shape[0])[:, None]
        return y if x.shape[0] > 1 else -y


@pytest.mark.slow
def test_a_scripts_own_exports_and_their_warnings_stay_the_same():
    model, example = Ordinary().eval(), (torch.ones(3, 8),)

    def exports():
        file = io.BytesIO()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.onnx.export(model, example, file, dynamo=False)
        places = {(each.filename, each.lineno) for each in caught if each.category is torch.jit.TracerWarning}
        assert __file__ in {file for file, _ in places}
        program = torch.export.export(model, example).graph_module.code
        compiled = torch.compile(lambda x: x.sin().to(x.dtype), backend="eager", fullgraph=True)(
            *example
        ).tolist()
        traced = [each.code for each in torch.jit.trace(model, example).modules()]
        return file.getvalue(), places, program, compiled, traced, torch.jit.script(model).code

    outside = exports()
    with cpu_only():
        assert exports() == outside


class ForGpu(nn.Linear):
    def __init__(self):
        super().__init__(8, 4, device="cuda")
        self.mean = torch.cuda.FloatTensor(8).fill_(0.5)
        self.device = torch.device("cuda:0")

    def forward(self, x):
        steps = torch.arange(x.shape[0], device="cuda").type(torch.cuda.FloatTensor)
        with torch.autocast("cuda"):
            y = super().forward(x.cuda() - self.mean.to(self.device))
        torch.cuda.synchronize()
        return y + steps.to("cuda")[:, None] + (100 if torch.cuda.is_available() else 0)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "onnx", "exporter": "torchscript"},
        pytest.param({"format": "onnx", "exporter": "dynamo"}, marks=pytest.mark.slow),
        {"format": "torchscript", "method": "trace"},
        pytest.param({"format": "pt2"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_exporter_gives_a_file_for_the_cpu(tmp_path, options):
    artifact = staged(tmp_path, ForGpu, options)
    assert not artifact.warnings()
    x, state = torch.randn(3, 8), artifact.materials.model().module.state_dict()
    expected = (x - 0.5) @ state["weight"].T + state["bias"] + torch.arange(3)[:, None]
    if options["format"] == "onnx":
        found = torch.tensor(onnxruntime.InferenceSession(artifact.path).run(None, {"x": x.numpy()})[0])
    elif options["format"] == "pt2":
        found = torch.export.load(artifact.path).module()(x)
    else:
        found = torch.jit.load(artifact.path)(x)
    torch.testing.assert_close(found, expected)


def shifted(x):
    return x.cuda() + torch.ones(4, device="cuda").to(torch.device("cuda:1"))


class Compiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 4)

    def forward(self, x):
        return shifted(self.fc(x.to("cuda")))


def test_compiled_code_is_rewritten_too(tmp_path):
    artifact = staged(tmp_path, Compiled, {"format": "torchscript", "method": "script"})
    assert not artifact.warnings()
    x = torch.randn(3, 8)
    torch.testing.assert_close(torch.jit.load(artifact.path)(x), artifact.materials.model().module.fc(x) + 1)


def test_compiled_code_that_asks_for_the_device_stays_as_it_is():
    def like(x, y):
        return y.cuda() if x.is_cuda else y

    with cpu_only():
        assert "cuda(y)" in torch.jit.script(like).code


def test_the_bytes_are_the_same_with_a_gpu(tmp_path, monkeypatch):
    without = staged(tmp_path, ForGpu, {"format": "onnx"}).path.read_bytes()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert staged(tmp_path, ForGpu, {"format": "onnx"}).path.read_bytes() == without


class WithExtension(nn.Linear):
    def __init__(self, fault):
        super().__init__(8, 4)
        self.fault = fault
        if fault == "import":
            import correlation_cuda  # noqa: F401

    def forward(self, x):
        if self.fault == "kernel":
            torch.cudnn_grid_sampler(x[None, None], x[None, None])
        if self.fault == "start":
            torch.cuda.cudart()
        return super().forward(x.cuda()[:, :3])


@pytest.mark.parametrize("fault", ["import", "kernel", "start", "shape"])
def test_what_needs_a_real_gpu_is_told_so(tmp_path, fault):
    with pytest.raises(WeightsmithError) as caught:
        staged(tmp_path, WithExtension, {"format": "onnx"}, {"fault": fault})
    assert str(caught.value).count("need a real GPU") == (fault != "shape")


@pytest.mark.slow
def test_a_module_may_say_cuda_as_it_is_imported(tmp_path):
    project = Project(tmp_path)
    project.write(
        "net.py",
        """
        import torch
        torch.cuda.set_device(0)
        torch.set_default_device("cuda")
        Tensor = torch.cuda.FloatTensor
        MEAN = Tensor([1, 2]).cuda()

        class Net(torch.nn.Linear):
            @torch.cuda.amp.autocast()
            def forward(self, x):
                return super().forward(x - MEAN)

        def samples():
            return torch.ones(4, 2).cuda()
        """,
    )
    recipe = {
        "source": "model",
        "model": {"_target_": "net.Net", "_args_": [2, 2]},
        "inputs": {"x": {"shape": ["batch", 2], "data": {"_target_": "net.samples"}}},
        "artifacts": {"onnx": {"format": "onnx"}, "half": {"format": "torch", "dtype": "float16"}},
    }
    project.recipe("net", recipe)
    assert set(project.doit().outcomes.values()) == {"built"}
    project.weightsmith("bench", "net:half")


@pytest.mark.slow
def test_a_file_that_torch_jit_load_reads_is_an_input(tmp_path):
    project = Project(tmp_path)
    project.write("net.py", "import torch\ndef make():\n    return torch.jit.load('layer.ts')\n")
    recipe = {"source": "model", "model": {"_target_": "net.make"}}
    project.recipe("net", recipe | {"artifacts": {"it": {"format": "safetensors"}}})
    for layer in (nn.Linear(2, 2), nn.Linear(2, 2)):
        torch.jit.save(torch.jit.script(layer), tmp_path / "layer.ts")
        assert set(project.doit().outcomes.values()) == {"built"}
        (path,) = tmp_path.glob("artifacts/net/*.safetensors")
        assert safetensors.torch.load_file(path)["weight"].equal(layer.weight)
