import shutil
import subprocess

import pytest

from tests.engine.downloads.helpers import Watching, contents, sha256, sharded, weights
from weightsmith.engine.sources.downloads import DOWNLOADS, check_local_pin
from weightsmith.errors import WeightsmithError

INDEX = "model.safetensors.index.json"


@pytest.fixture
def pin(tmp_path):
    """Of the shards in tmp_path/net, by the command in the docs."""
    (tmp_path / "net").mkdir()
    for name, content in sharded().items():
        (tmp_path / "net" / name).write_bytes(content)
    command = "LC_ALL=C; sha256sum *.safetensors* | sha256sum"
    return subprocess.check_output(command, shell=True, cwd=tmp_path / "net", text=True)[:64]


@pytest.mark.parametrize("path", ["net", f"net/{INDEX}"])
def test_a_pin_covers_local_shards(tmp_path, pin, path):
    check_local_pin(path, pin, tmp_path, activity := Watching())
    assert activity.warnings == []
    (tmp_path / "net/two.safetensors").write_bytes(weights(2, "b"))
    with pytest.raises(WeightsmithError, match="has, over its 3 files, the SHA-256"):
        check_local_pin(path, pin, tmp_path, activity)


def test_a_pin_covers_remote_shards_under_any_signature(web, get, pin):
    web.files |= sharded(value=2)
    with pytest.raises(WeightsmithError, match="over its 3 files"):
        get(f"{web.url}/{INDEX}", pin)
    assert get.kept() == []
    web.files |= sharded()
    assert contents(get(f"{web.url}/{INDEX}?sig=one", pin)) == sharded()
    assert contents(get(f"{web.url}/{INDEX}?sig=two", pin, network="ask")) == sharded()


def test_the_digest_of_an_index_alone_is_refused_with_the_full_pin(web, get, tmp_path, pin):
    web.files |= sharded()
    alone, message = sha256(sharded()[INDEX]), f"only one of the 3 files .* set it to {pin}"
    with pytest.raises(WeightsmithError, match=message):
        get(f"{web.url}/{INDEX}", alone)
    with pytest.raises(WeightsmithError, match=message):
        check_local_pin("net", alone, tmp_path, Watching())


def test_init_pins_an_index_with_its_shards(web, project, pin):
    web.files |= sharded()
    project.weightsmith("init", f"{web.url}/{INDEX}")
    assert pin in next((project / "recipes").iterdir()).read_text()


def test_reproduce_holds_shards_to_the_release(web, project, pin):
    web.files |= sharded()
    project.recipe("net", {"source": {"path": f"{web.url}/{INDEX}"}, "artifacts": {"a": {"format": "torch"}}})
    project.doit("release", "release.version=1")
    shutil.rmtree(project / DOWNLOADS)
    web.files |= sharded(value=2)
    assert f"source.sha256 is {pin}" in project.weightsmith("reproduce", "releases/1", ok=False).output
