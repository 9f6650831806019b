"""A URL brings all the files of a checkpoint's ranks, and a variant's shards."""

import io

import pytest
import torch

from tests.checkpoints.oracle import assert_same, network, refusal, weights_of
from tests.checkpoints.ranks import fsdp_state, save_offset_files, save_ranks
from tests.engine.downloads.helpers import contents, sha256, sharded
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads, checkpoint_digests
from weightsmith.engine.sources.opening import OpenSource
from weightsmith.errors import WeightsmithError
from weightsmith.schema.source import Source
from weightsmith.storage.pins import pin_of

pytestmark = pytest.mark.filterwarnings("ignore")


def by_name(files):
    return {file.name: file.read_bytes() for file in files}


@pytest.mark.parametrize("name", ["model_world_size_2_rank_{rank}.pt", "part{rank}.pt"])
def test_one_ranks_url_brings_the_others_under_one_pin(tmp_path, get, web, name):
    files = save_ranks(tmp_path / "run", 2, fsdp_state, name)
    web.files |= by_name(files)
    url = f"{web.url}/{files[1].name}"
    assert_same(weights_of(get(url, pin_of(checkpoint_digests(tmp_path / "run")))), network().state_dict())
    with pytest.raises(WeightsmithError, match="only one of the 2 files"):
        get(url, sha256(files[1].read_bytes()))
    del web.files[files[0].name]
    with pytest.raises(WeightsmithError, match=files[0].name):
        get(url)


@pytest.mark.parametrize("save", [save_ranks, save_offset_files])
def test_a_folder_of_ranks(tmp_path, get, hub, save):
    files = by_name(save(tmp_path / "run", 2, fsdp_state))
    hub.push("main", files | {"optim_world_size_2_rank_0.pt": b"large"})
    folder = get("hf://org/net")
    assert by_name(folder.iterdir()) == contents(folder) == files


def test_one_file_of_offsets_is_refused(tmp_path, get, hub):
    files = by_name(save_offset_files(tmp_path / "run", 2, fsdp_state))
    hub.push("main", files)
    assert "Give the path of the folder" in refusal(get(f"hf://org/net/{min(files)}"))


def served(root, web, name, **entries):
    torch.save({"module": network().state_dict()} | entries, file := io.BytesIO())
    web.files[name] = file.getvalue()
    return OpenSource(Source(f"{web.url}/{name}"), root, Downloads(root), Activity())


@pytest.mark.parametrize(
    "name", ["rank0.pt", "model_tp_00.pt", "rank_0/model.pt", "mp_rank_00_model_states.pt"]
)
def test_a_first_ranks_url_is_not_taken_for_the_whole(tmp_path, web, name):
    with pytest.raises(WeightsmithError, match=r"first of several ranks.*Download the folder"):
        served(tmp_path, web, name)


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("mp_rank_00_model_states.pt", {"mp_world_size": 1}),
        ("world_size_1_rank_0.pt", {}),
        ("lora_rank8.pt", {}),
    ],
)
def test_a_url_of_the_only_rank_or_of_none_is_read(tmp_path, web, name, entries):
    assert_same(weights_of(served(tmp_path, web, name, **entries).main), network().state_dict())


def test_a_first_ranks_url_is_read_where_it_brings_the_others(tmp_path, web):
    web.files |= by_name(save_ranks(tmp_path / "run", 2, fsdp_state, "rank{rank}.pt"))
    source = OpenSource(Source(f"{web.url}/rank0.pt"), tmp_path, Downloads(tmp_path), Activity())
    assert_same(weights_of(source.main), network().state_dict())


def test_a_variants_index(get, hub):
    files = {name.replace("index", "index.fp16"): data for name, data in sharded().items()}
    hub.push("main", files)
    assert contents(get("hf://org/net")) == files
    hub.push("both", files | {"model.bf16.safetensors": b"large"})
    with pytest.raises(WeightsmithError, match=r"several checkpoints: model\.bf16\.safetensors, model\.s"):
        get("hf://org/net@both")
