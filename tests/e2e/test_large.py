"""Budgets of memory, numbers of cores and devices, through real runs."""

import json
import os
import re

import pytest
import torch
import transformers

NET = """
import json, os, psutil, torch

class Net(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(*(torch.nn.Linear(width, width) for _ in range(16)))

    def forward(self, x):
        for layer in self:
            x = x + layer(x).tanh()
        if not torch.jit.is_tracing():
            seen = [torch.get_num_threads(), psutil.Process().memory_info().rss]
            os.write(2, f"seen {json.dumps(seen)}\\n".encode())
        return x
"""
PEAK = """
import resource

def score(model):
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 800e3
    return 1
"""


def with_net(project, width, **artifacts):
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(16)))
    torch.save(layers.state_dict(), project / "net.pt")
    project.write("net.py", NET)
    model = {"_target_": "net.Net", "width": width}
    recipe = {"source": {"path": "net.pt"}, "model": model, "inputs": {"x": {"shape": ["batch", width]}}}
    project.recipe("net", recipe | {"artifacts": artifacts})


def seen_in_log(project, name):
    """The threads and the resident bytes of each of the model's calls."""
    log = (project / f".weightsmith/logs/net/{name}.log").read_text()
    return list(zip(*map(json.loads, re.findall(r"^seen (.*)", log, re.MULTILINE)), strict=True))


@pytest.mark.slow
def test_a_model_over_the_budget_is_streamed_and_its_export_refused(project):
    with_net(project, 2560, half={"format": "safetensors", "dtype": "float16"}, onnx={"format": "onnx"})
    run = project.doit("--continue", "project.max_memory=600MB", ok=False)
    assert run.outcomes == {"net:half": "built", "net:onnx": "failed"}
    assert 0 < project.manifest("net:half")["checks"]["outputs"]["error"] < 0.01
    # The weights alone have 420 MB, and torch takes over 200.
    assert max(seen_in_log(project, "half")[1]) < 550e6
    assert "needs the whole model in memory" in run.output and "project.max_memory=1.8GB" in run.output
    # The budget is no input.
    assert project.doit("net:half").outcomes == {}

    run = project.doit("net:half", "project.max_memory=100MB", "net.artifacts.half.dtype=bfloat16", ok=False)
    assert "project.max_memory=0.6GB" in run.output and "run: false" in run.output
    overrides = ["net.artifacts.half.dtype=bfloat16", "net.artifacts.half.check.run=false"]
    assert "not run" in project.doit("net:half", "project.max_memory=100MB", *overrides).output

    project.append("net.py", "Net.forward = lambda self, x: {torch.nn.Parameter: x}[type(self[0].weight)]")
    output = project.doit("net:half", "project.max_memory=600MB", ok=False).output
    assert "its weights were streamed" in output and "project.max_memory=1.8GB" in output


@pytest.mark.slow
def test_reproduce_takes_the_budget(project):
    with_net(project, 8, half={"format": "torch", "dtype": "float16"})
    project.doit("release", "release.version=1")
    run = project.weightsmith("reproduce", "releases/1", "project.max_memory=100MB", ok=False)
    assert "project.max_memory is 100 MB" in run.output


@pytest.mark.slow
def test_the_loader_of_transformers_leaves_a_streamed_models_weights_on_disk(project):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=512, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        project / "hf"
    )
    project.write("peak.py", PEAK)
    check = {"samples": 2, "steps": 2, "metric": {"_target_": "peak.score", "max_drop": 0}}
    artifacts = {"half": {"format": "native", "dtype": "float16", "check": check}}
    project.recipe("net", {"source": {"path": "hf"}, "kind": "transformers", "artifacts": artifacts})
    # In float32 the weights have 540 MB, and the libraries take over 400.
    assert project.doit("project.max_memory=1GB").outcomes == {"net:half": "built"}


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="it needs two cores")
@pytest.mark.slow
def test_checks_take_every_core_and_the_bytes_do_not_depend_on_them(project):
    calibrated = {"format": "onnx", "from": "onnx", "quantize": "static", "check": {"tolerance": 0.5}}
    with_net(
        project, 256, half={"format": "torch", "dtype": "float16"}, onnx={"format": "onnx"}, int8=calibrated
    )
    project.write("samples.py", "import torch\ndef some():\n    return torch.randn(16, 256)\n")
    data = "net.inputs.x.data={_target_: samples.some}"
    project.doit(data)
    assert min(seen_in_log(project, "half")[0]) > 1
    files = {name: data for name, data in project.artifacts().items() if "manifest" not in name}

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        project.doit(data, "project.artifacts_dir=again", "project.cache.max_size=0")
    finally:
        os.sched_setaffinity(0, cores)
    assert set(seen_in_log(project, "half")[0]) == {1}
    assert len(files) == 3
    for name in files:
        assert (project / "again" / name).read_bytes() == (project / "artifacts" / name).read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without a GPU")
def test_a_device_that_is_not_there_is_refused_and_the_artifact_stays(project):
    with_net(project, 8, half={"format": "torch", "dtype": "float16"})
    project.doit()
    written = project.written()
    assert "must be cpu, cuda or cuda:N" in project.doit("project.device=gpu", ok=False).output
    run = project.doit("project.device=cuda", ok=False)
    assert "project.device is cuda, and torch" in run.output and "project.device=cpu" in run.output
    assert project.doit().outcomes == {} and project.written() == written


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_a_gpu_checks_the_same_bytes_again(project):
    with_net(project, 256, half={"format": "torch", "dtype": "float16"}, onnx={"format": "onnx"})
    project.doit()
    assert set(project.doit("project.device=cuda").outcomes.values()) == {"checked"}
    assert "on cuda" in project.weightsmith("bench", "net:half", "project.device=cuda").output
