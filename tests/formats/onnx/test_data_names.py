"""The data file of a graph in a library's folder, and in a bundle of such folders."""

import json

import numpy as np
import onnxruntime
import pytest

from tests.kinds.tiny import save, tokenizer
from tests.staging import Staged
from weightsmith.errors import CheckError
from weightsmith.formats.materials import JobContext, Member
from weightsmith.formats.onnx import files
from weightsmith.formats.onnx.data_names import config_declaring
from weightsmith.pipeline.artifact import Artifact
from weightsmith.recipes.recipe import read_recipe
from weightsmith.storage.digests import digest_file
from weightsmith.storage.paths import files_under

FILES = {
    "onnx/model.onnx": "fp32/model.onnx",
    "onnx/model_quantized.onnx": "int8/model.onnx",
    ".": "fp32/*.json",
}
RECIPE = {
    "source": {"path": "model"},
    "kind": "transformers",
    "artifacts": {
        "fp32": {"format": "onnx"},
        "int8": {"format": "onnx", "from": "fp32", "quantize": "dynamic", "check": {"tolerance": 0.5}},
        "web": {"format": "bundle", "files": FILES},
    },
}


def large_folders(root, monkeypatch):
    """Builds both folders as if the model were over 2 GB, and returns the quantized artifact."""
    monkeypatch.setattr(files, "LARGEST_FILE", 1000)
    save(root / "model", "BertModel", tokenizer(), max_position_embeddings=80)
    return Staged(root, RECIPE, "int8")


def bundle(root, int8):
    """Writes root/web. Returns a function that checks it."""
    members = {
        name: Member(folder, {file: digest_file(file) for file in folder.iterdir()}, [])
        for name, folder in {"fp32": root / "staged/fp32/fp32", "int8": int8.path}.items()
    }
    job = read_recipe("net", RECIPE, "net.yaml", root).jobs["web"]
    artifact = Artifact(job, JobContext(root, None, None, members=members))
    details = artifact.format.write(artifact.materials, root / "web")
    return lambda: artifact.format.check(artifact.materials, root / "web", details)


def declared(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("transformers.js_config", {}).get("use_external_data_format")


def answer(path):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {port.name: np.ones((1, 3), np.int64) for port in session.get_inputs()})[0]


@pytest.mark.slow
def test_the_data_file_has_the_name_that_is_fetched_and_follows_its_graph(tmp_path, monkeypatch):
    int8 = large_folders(tmp_path, monkeypatch)
    int8.check()
    assert [name for name in files_under(int8.path) if "onnx" in name] == ["model.onnx", "model.onnx_data"]
    assert declared(int8.path) == {"model.onnx": 1}

    check_bundle = bundle(tmp_path, int8)
    check_bundle()
    web = tmp_path / "web"
    assert declared(web) == {"model.onnx": 1, "model_quantized.onnx": 1}
    assert len(files_under(web / "onnx")) == 4
    assert np.array_equal(answer(web / "onnx/model_quantized.onnx"), answer(int8.path / "model.onnx"))
    # As a plain copy, it would read the float32 graph's data file.
    (web / "onnx/model_quantized.onnx").write_bytes((int8.path / "model.onnx").read_bytes())
    with pytest.raises(CheckError, match=r"model_quantized\.onnx is not the file"):
        check_bundle()

    (int8.path / "config.json").write_bytes((tmp_path / "model/config.json").read_bytes())
    with pytest.raises(CheckError, match=r"doesn't tell transformers\.js"):
        int8.check()
    model = files.load(int8.path / "model.onnx")
    files.save(model, tmp_path / "plain/model.onnx")
    (int8.path / "model.onnx_data").unlink()
    files.move(tmp_path / "plain/model.onnx", int8.path / "model.onnx")
    with pytest.raises(CheckError, match=r"its data file is model\.onnx\.data"):
        int8.check()


def test_a_config_loses_the_entry_of_a_data_file_that_is_gone(tmp_path):
    settings = {"dtype": "q8", "use_external_data_format": True}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "bert", "transformers.js_config": settings})
    )
    content = config_declaring(tmp_path / "config.json", ["model.onnx"])
    assert json.loads(content) == {"model_type": "bert", "transformers.js_config": {"dtype": "q8"}}
    (tmp_path / "config.json").write_bytes(content)
    assert config_declaring(tmp_path / "config.json", ["model.onnx"]) is None
