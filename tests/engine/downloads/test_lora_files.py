"""A diffusion model's LoRA file at a URL."""

import pytest

from tests.engine.downloads.helpers import weights
from weightsmith.checkpoints.adapters import adapter_files
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.layouts import AdapterLayout
from weightsmith.errors import WeightsmithError


def fetched(root, url):
    local = Downloads(root).locate(url, None, Activity(), AdapterLayout())
    return [file.read_bytes() for file in adapter_files(local)]


def test_a_web_server_is_asked_for_the_file_alone(web, tmp_path):
    assert fetched(tmp_path, web.net) == [weights()]


@pytest.mark.parametrize("name", ["pytorch_lora_weights.safetensors", "style.safetensors"])
def test_a_repository_gives_its_one_file(hub, tmp_path, name):
    earlier = {"checkpoint-5/pytorch_lora_weights.safetensors": weights(3), "README.md": b"a style"}
    hub.push("lora", earlier | {name: weights(2)})
    assert fetched(tmp_path, "hf://org/net@lora") == [weights(2)]


def test_of_several_files_one_must_be_named(hub, tmp_path):
    hub.push("main", {"a.safetensors": weights(2), "b.safetensors": weights(3)})
    with pytest.raises(WeightsmithError, match=r"hf://org/net holds a.safetensors, b.safetensors. Name"):
        fetched(tmp_path, "hf://org/net")
    assert fetched(tmp_path, "hf://org/net/b.safetensors") == [weights(3)]
