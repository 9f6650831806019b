"""`diff` of two model folders: their side files count."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save, save_file

from weightsmith.cli.main import main

RELEASE = Path(__file__).parents[1] / "compatibility/e84fd08/releases/1.0"
CONFIG = {"model_type": "toy", "layers": 2, "torch_dtype": "float32", "transformers_version": "4.1"}
TEMPLATE = "{% for message in messages %}" * 9 + "<|user|>{{ message.content }}"
WEIGHTS = {"a": np.linspace(0, 1, 7, dtype="f"), "b": np.ones(3, "f")}


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink(missing_ok=True)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        elif name.endswith(".safetensors"):
            save_file(content, path)
        else:
            path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return folder


MODEL = {
    "model.safetensors": WEIGHTS,
    "config.json": CONFIG,
    "tokenizer_config.json": {"chat_template": TEMPLATE, "add_bos_token": True},
    "vocab.txt": "a\nb\nc\n",
    "modules.json": [{"path": "2_Dense"}],
    "2_Dense/model.safetensors": {"dense": np.ones(2, "f")},
}


@pytest.fixture
def diff(tmp_path, capsys):
    """The exit status and the text, for a model and a copy with these files changed."""

    def run(changes, *words, files=MODEL):
        a, b = write(tmp_path / "a", files), write(tmp_path / "b", files | changes)
        code = main(["diff", str(a), str(b), *words])
        text = "".join(capsys.readouterr())
        assert main(["diff", str(a), str(b), "--json", *words]) == code
        assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["equal"] == (code == 0)
        return code, text

    return run


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"config.json": CONFIG | {"layers": 3}}, "layers: 2 -> 3"),
        ({"config.json": CONFIG | {"eps": float("nan")}}, "eps: added"),
        ({"config.json": CONFIG | {"torch_dtype": "bfloat16"}}, '"float32" -> "bfloat16"'),
        ({"config.json": "{broken"}, "line 1 + {broken"),
        ({"tokenizer_config.json": {"chat_template": TEMPLATE, "add_bos_token": 1}}, "true -> 1"),
        ({"tokenizer_config.json": {"chat_template": TEMPLATE.replace("user", "human")}}, "<|human|>"),
        ({"vocab.txt": "a\n\x1bx\nb\nc\n"}, "line 2 + \\x1bx"),
        ({"vocab.txt": None}, "vocab.txt: only in A"),
        ({"chat_template.jinja": TEMPLATE}, "chat_template.jinja: only in B"),
        ({"projector.safetensors": {"weight": np.ones(2, "f")}}, "projector.safetensors: only in B"),
        ({"adapter_config.json": {}}, "adapter_config.json: only in B"),
        ({"2_Dense/model.safetensors": {"dense": np.zeros(2, "f")}}, "dense: relative L2 1"),
        ({"2_Dense/model.safetensors": None}, "2_Dense/model.safetensors: only in A"),
    ],
)
def test_a_changed_side_file_is_a_difference(diff, changes, shown):
    for words in ([], ["--tolerance", "0.01"]):
        code, text = diff(changes, *words)
        assert code == 1 and shown in text
        assert text.endswith("Different. Of 2 tensors: 2 identical. 1 other file differs.\n")
    assert diff(changes, "--no-side-files")[0] == 0


SHARDED = {
    "model.safetensors": None,
    "model-00001-of-00002.safetensors": {"a": WEIGHTS["a"]},
    "model-00002-of-00002.safetensors": {"b": WEIGHTS["b"]},
    "model.safetensors.index.json": {
        "weight_map": {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    },
}


@pytest.mark.parametrize(
    "changes",
    [
        SHARDED,
        {"checkpoint-5/model.safetensors": {"a": WEIGHTS["b"]}},
        {"pytorch_model.bin": save(WEIGHTS)},
        {
            "config.json": "\ufeff" + json.dumps(CONFIG, indent=4, sort_keys=True),
            "vocab.txt": "a\r\nb\r\nc\r\n",
        },
        {"config.json": {"model_type": "toy", "layers": 2, "dtype": "float32", "transformers_version": "5"}},
        {"config.json": {"model_type": "toy", "layers": 2, "_name_or_path": "run"}},
        {"optimizer.pt": "x", "trainer_state.json": {}, "train.py": "", "runs/log.txt": "", ".git/HEAD": ""},
    ],
)
def test_layout_formatting_and_training_state_are_no_difference(diff, changes):
    assert diff(changes)[0] == 0


def test_a_cast_is_within_a_tolerance(diff):
    half = {name: tensor.astype("e") for name, tensor in WEIGHTS.items()}
    changes = {
        "model.safetensors": half,
        "config.json": CONFIG | {"torch_dtype": "float16", "dtype": "float16"},
    }
    assert diff(changes)[0] == 1
    assert diff(changes, "--tolerance", "0.001")[0] == 0


def test_code_that_the_configuration_names_counts(diff):
    files = MODEL | {"config.json": {"auto_map": {"AutoModel": "net.Net"}}, "net.py": "x = 1\n"}
    assert "net.py: only in A" in diff({"net.py": None}, files=files)[1]


def test_a_private_file_is_compared_and_not_shown(diff):
    code, text = diff({"token.txt": "secret-2"}, files=MODEL | {"token.txt": "secret-1"})
    assert code == 1 and "token.txt" in text and "secret" not in text


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"model_index.json": {"unet": ["diffusers", "Other"]}}, 1),
        ({"scheduler/scheduler_config.json": {"steps": 2}}, 1),
        ({"unet/config.json": {"size": 1, "_diffusers_version": "1"}}, 0),
    ],
)
def test_a_pipelines_files_count(diff, changes, code):
    files = {
        "model_index.json": {"unet": ["diffusers", "Net"]},
        "unet/diffusion_pytorch_model.safetensors": WEIGHTS,
        "unet/config.json": {"size": 1},
        "scheduler/scheduler_config.json": {"steps": 1},
    }
    assert diff(changes, files=files)[0] == code


@pytest.mark.parametrize("graph", ["model.onnx", "onnx/model.onnx"])
def test_a_file_named_after_a_graph_is_not_taken_for_its_data(tmp_path, diff, graph):
    for side in "ab":
        (tmp_path / side / graph).parent.mkdir(parents=True)
        shutil.copy(RELEASE / "bert/onnx/model.onnx", tmp_path / side / graph)
    files = {"config.json": CONFIG, "model.onnx.json": {"rate": 1}}
    assert diff({"config.json": json.dumps(CONFIG, indent=1)}, files=files)[0] == 0
    assert diff({"model.onnx.json": {"rate": 2}}, files=files)[0] == 1


def test_a_remote_folders_side_files_are_fetched(tmp_path, capsys):
    import fsspec

    local = write(tmp_path / "a", MODEL)
    remote = f"memory://{tmp_path.name}/model"
    fsspec.filesystem("memory").put(str(local), remote, recursive=True)
    assert main(["diff", str(local), remote]) == 0
    write(local, {"config.json": CONFIG | {"layers": 3}})
    assert main(["diff", str(local), remote]) == 1
    assert "layers: 3 -> 2" in capsys.readouterr().out


@pytest.mark.parametrize(("changes", "code"), [({"vocab.txt": "b"}, 1), ({"config.json": "{ }"}, 0)])
def test_the_files_beside_an_openvino_model_count(diff, changes, code):
    graph = '<?xml version="1.0"?>\n<net name="net" version="11"><layers/><edges/></net>'
    files = {"model.xml": graph, "model.bin": "", "config.json": "{}", "vocab.txt": "a"}
    status, text = diff(changes, files=files)
    assert status == code and "model.bin" not in text
