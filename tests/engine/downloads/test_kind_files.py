"""The files that a kind reads beside weights on the Hub."""

import pytest

from tests.engine.downloads.helpers import weights
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import find_kind_files
from weightsmith.engine.sources.opening import OpenSource
from weightsmith.errors import WeightsmithError
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source
from weightsmith.storage import side_files


def files_beside(root, url, refresh=False, lora=(), **options):
    spec, downloads = (
        ModelSpec(Source(url, lora=lora), {"name": "transformers"} | options),
        Downloads(root, "refresh" if refresh else "reuse"),
    )
    source = OpenSource(spec.source, root, downloads, Activity())
    found = find_kind_files(spec, source, root, downloads, Activity())
    return {name: file.read_bytes() for name, file in found.files.items()}


@pytest.mark.parametrize("tail", ["", "/", "@main", "/model.safetensors"])
def test_they_are_of_the_commit_that_the_weights_came_from(hub, get, tmp_path, tail):
    wanted = {"config.json": b"{}", "vocab.txt": b"a", "1_Pooling/config.json": b"[]"}
    others = {"model.safetensors": weights(), "onnx/config.json": b"other", "modeling.py": b"code"}
    hub.push("main", wanted | others)
    get(url := f"hf://org/net{tail}")
    hub.push("main", wanted | others | {"vocab.txt": b"b"})
    assert files_beside(tmp_path, url) == wanted
    assert files_beside(tmp_path, url, refresh=True) == wanted | {"vocab.txt": b"b"}


def test_side_files_come_along_but_for_large_recordings(hub, tmp_path, monkeypatch):
    wanted = {"config.json": b"{}", "new_config.json": b"{}", "extras/table.txt": b"a", "demo.mp4": b"a"}
    others = {
        ".gitattributes": b"",
        "runs/a": b"",
        "model.fp16.safetensors": b"",
        "original/params.json": b"",
    }
    hub.push("main", wanted | others | {"model.safetensors": weights(), "original/a.pth": b""})
    assert files_beside(tmp_path, "hf://org/net") == wanted
    # The stand-in for the Hub says that each file has one byte.
    monkeypatch.setattr(side_files, "LARGEST", 0)
    assert files_beside(tmp_path / "again", "hf://org/net").keys() == wanted.keys() - {"demo.mp4"}


def test_a_checkpoint_with_nothing_beside_it(hub, tmp_path):
    hub.push("main", {"model.safetensors": weights()})
    assert files_beside(tmp_path, "hf://org/net") == {}


def test_an_adapters_tokenizer_replaces_the_bases(hub, tmp_path):
    base = {
        "model.safetensors": weights(),
        "config.json": b"{}",
        "vocab.txt": b"a",
        "chat_template.jinja": b"a",
    }
    adapter = {"adapter_model.safetensors": weights(), "adapter_config.json": b"{}", "tokenizer.json": b"b"}
    hub.push("main", base | {f"tuned/{name}": data for name, data in adapter.items()})
    found = files_beside(tmp_path, "hf://org/net", lora=("hf://org/net/tuned",))
    assert found == {"config.json": b"{}", "tokenizer.json": b"b"}


def test_an_adapter_on_a_web_server_is_not_given_the_bases_tokenizer(hub, web, tmp_path):
    hub.push("main", {"model.safetensors": weights(), "config.json": b"{}", "tokenizer.json": b"a"})
    web.files |= {"adapter_model.safetensors": weights(), "adapter_config.json": b"{}"}
    lora = (f"{web.url}/adapter_model.safetensors",)
    with pytest.raises(WeightsmithError, match=r"fine-tune's tokenizer can't be found.*files: FOLDER"):
        files_beside(tmp_path, "hf://org/net", lora=lora)
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/tokenizer.json").write_bytes(b"b")
    assert files_beside(tmp_path, "hf://org/net", lora=lora, files=["tuned"])["tokenizer.json"] == b"b"
