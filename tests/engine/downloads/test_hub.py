import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import yaml
from huggingface_hub import constants, hf_hub_download

from tests.engine.downloads.helpers import Watching, contents, sha256, sharded, weights
from weightsmith.cli.main import main
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import DOWNLOADS, Downloads
from weightsmith.engine.sources.layouts import ChosenFiles
from weightsmith.errors import WeightsmithError
from weightsmith.storage import sharing
from weightsmith.storage.paths import files_under
from weightsmith.storage.remote import downloads as remote
from weightsmith.storage.remote.receipts import clear_partial_downloads


@pytest.mark.parametrize(
    ("branch", "spelled"),
    [("v2", "v2"), ("refs/pr/1", "refs/pr/1"), ("team/tuned", "team/tuned"), ("team/tuned", "team%2Ftuned")],
)
def test_hub_revisions(hub, get, capfd, branch, spelled):
    hub.push(branch, {"unet/model.safetensors": weights(2)})
    activity = Watching()
    path = get(f"hf://org/net@{spelled}/unet/model.safetensors", activity=activity)
    assert path.read_bytes() == weights(2)
    assert ("downloading model.safetensors", 1.0) in activity.seen
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("tail", ["", "@main", "/unet/", "@main/unet/model.safetensors.index.json"])
def test_hub_folders_and_indexes(hub, get, tail):
    hub.push("main", sharded() | sharded("unet/", 2) | {"pytorch_model.bin": b"the same again"})
    assert contents(get(f"hf://org/net{tail}")) == sharded(value=2 if "unet" in tail else 1)
    assert not any("pytorch_model" in request for request in hub.requests)


def test_a_hub_branch_moves_only_on_request(hub, get):
    get("hf://org/net")
    hub.requests.clear()
    get("hf://org/net", network="refresh")
    assert not any("resolve" in request for request in hub.requests)
    hub.push("main", {"model.safetensors": weights(2)})
    assert contents(get("hf://org/net")) == {"model.safetensors": weights()}
    assert contents(get("hf://org/net", network="refresh")) == {"model.safetensors": weights(2)}


def test_the_hubs_own_cache_spares_the_network_unless_it_is_wrong(hub, get):
    hf_hub_download("org/net", "model.safetensors")
    hub.push("main", {"model.safetensors": weights(2)})
    hub.requests.clear()
    assert get("hf://org/net/model.safetensors", sha256(weights())).read_bytes() == weights()
    assert get(f"hf://org/net@{hub.first}/model.safetensors").read_bytes() == weights()
    assert hub.requests == []
    assert get("hf://org/net/model.safetensors", sha256(weights(2))).read_bytes() == weights(2)
    assert get("hf://org/net@main/model.safetensors").read_bytes() == weights(2)


def test_a_large_file_in_the_hubs_own_cache_is_not_stored_again(hub, get, monkeypatch):
    monkeypatch.setattr(sharing, "LARGE_BYTES", 100)
    theirs = Path(hf_hub_download("org/net", "model.safetensors")).resolve()
    url = f"hf://org/net@{hub.first}/model.safetensors"
    assert get(url).samefile(theirs)
    theirs.write_bytes(weights(2))
    assert get(url).read_bytes() == weights()


def test_a_download_that_was_touched_is_read_once(hub, get, monkeypatch):
    url = f"hf://org/net@{hub.first}/model.safetensors"
    get(url).touch()
    get(url)
    monkeypatch.setattr("weightsmith.storage.remote.receipts.sha256_file", pytest.fail)
    assert get(url).read_bytes() == weights()


def test_init_fits_an_adapter_to_its_base_without_fetching_the_weights(hub, tmp_path, monkeypatch):
    hub.push("v2", {"model.safetensors": weights(), "config.json": b'{"torch_dtype": "bfloat16"}'})
    hub.info = {"safetensors": {"parameters": {"BF16": 10**12}, "total": 10**12}}
    monkeypatch.chdir(tmp_path)
    Path("tuned").mkdir()
    config = {"base_model_name_or_path": "org/net", "revision": "v2", "r": 1}
    Path("tuned/adapter_config.json").write_text(json.dumps(config))
    pair = {"body.lora_A.weight": np.ones((1, 4), "f4"), "body.lora_B.weight": np.ones((6, 1), "f4")}
    safetensors.numpy.save_file(pair, "tuned/adapter_model.safetensors")
    assert main(["init", "tuned"]) == 0
    recipe = yaml.safe_load(Path("recipes/tuned.yaml").read_text())
    assert recipe["source"] == {"path": "hf://org/net@v2", "lora": "tuned"}
    assert recipe["artifacts"] == {"stripped": {"format": "native"}}
    assert not any("model.safetensors" in request for request in hub.requests)


def test_a_file_that_was_saved_over_in_the_hubs_own_cache_is_not_used(hub, get):
    Path(hf_hub_download("org/net", "model.safetensors")).write_bytes(weights(2))
    assert get(f"hf://org/net@{hub.first}/model.safetensors").read_bytes() == weights()


def test_offline_only_the_hubs_own_cache_is_used(hub, get, monkeypatch):
    hf_hub_download("org/net", "model.safetensors")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert get("hf://org/net/model.safetensors").read_bytes() == weights()
    with pytest.raises(WeightsmithError, match="HF_HUB_OFFLINE is set"):
        get("hf://org/net/other.safetensors")
    assert hub.requests == []


def test_the_hub_gets_the_token_and_is_retried(hub, get):
    hub.authorization, hub.faults = "Bearer hf_dummy", [502]
    assert get("hf://org/net/model.safetensors").read_bytes() == weights()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://org/nett/model.safetensors", "no model org/nett .*HF_TOKEN"),
        ("hf://datasets/org/net/a.pt", "no dataset org/net"),
        ("hf://org/net@v9/model.safetensors", "no branch, tag or commit 'v9'"),
        ("hf://org/net/model.safetensor", "Did you mean 'model.safetensors'"),
        ("hf://org/net@two", "^hf://org/net@two holds several checkpoints: a.pt, b.pt"),
    ],
)
def test_hub_mistakes(hub, get, url, message):
    hub.push("two", {"a.pt": b"", "b.pt": b""})
    with pytest.raises(WeightsmithError, match=message):
        get(url)


@pytest.mark.parametrize("fault", ["reset", (429, {"RateLimit": '"resolvers";r=0;t=40'})])
def test_the_hubs_client_keeps_its_own_retries(hub, get, waits, monkeypatch, fault):
    monkeypatch.setattr(remote, "RETRY_SECONDS", (0,))
    hub.faults = [None, *[fault] * 5]
    assert get("hf://org/net/model.safetensors").read_bytes() == weights()
    assert fault == "reset" or max(waits) >= 40


def test_the_hubs_rate_limit_is_waited_for_where_its_client_does_not(hub, get, waits):
    hub.faults = [(429, {"RateLimit": '"api";r=0;t=55'})]
    get("hf://org/net/model.safetensors")
    assert waits == [55]


@pytest.mark.parametrize(("token", "remedy"), [("hf_dummy", "your token may read gated"), (None, "log in")])
def test_a_gated_repository_gets_its_remedy(hub, get, monkeypatch, token, remedy):
    hub.is_gated = True
    monkeypatch.setattr("weightsmith.storage.remote.hub.get_token", lambda: token)
    with pytest.raises(WeightsmithError, match=f"is gated. Ask for access at {hub.url}/org/net, .*{remedy}"):
        get("hf://org/net")


@pytest.mark.parametrize("tail", ["", "/unet", "/unet/model.safetensors.index.json"])
def test_a_large_repository_is_listed_whole(hub, get, tail):
    hub.page = 4
    hub.push("main", {f"log{n}.txt": b"" for n in range(9)} | sharded() | sharded("unet/", 2))
    assert contents(get(f"hf://org/net{tail}")) == sharded(value=2 if tail else 1)


def test_chosen_files_of_one_commit_land_in_one_folder(hub, tmp_path):
    wanted = sharded("text/") | {"config.json": b"{}", "1_Pooling/config.json": b"{ }"}
    commit = hub.push("main", wanted | {"onnx/model.onnx": b"large", "model.safetensors": weights()})
    downloads = Downloads(tmp_path)
    chosen = ChosenFiles("json", lambda names: [name for name in names if name.endswith(".json")])
    folder = downloads.locate("hf://org/net", None, Activity(), chosen)
    assert {name: (folder / name).read_bytes() for name in files_under(folder)} == wanted
    assert downloads.version_of(folder) == commit
    assert files_under(downloads.locate("hf://org/net", None, Activity())) == ["model.safetensors"]


@pytest.mark.parametrize("is_sound", [True, False])
def test_an_interrupted_hub_download_goes_on_in_the_next_command(hub, get, tmp_path, monkeypatch, is_sound):
    class Interrupting(Watching):
        def set(self, stage, fraction=None):
            super().set(stage, fraction)
            if fraction and fraction > 0.6:
                raise KeyboardInterrupt

    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 500)
    with pytest.raises(KeyboardInterrupt):
        get("hf://org/net/model.safetensors", activity=Interrupting())
    clear_partial_downloads(tmp_path / DOWNLOADS)
    (start,) = [path for path in get.kept() if path.name == "model.safetensors"]
    if not is_sound:
        start.write_bytes(weights(2)[:2000])
    assert get("hf://org/net/model.safetensors").read_bytes() == weights()
    assert hub.sent[-1] == len(weights()) - (2000 if is_sound else 0)


def test_the_hubs_telemetry_is_off_although_its_client_was_imported_first(hub, get, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    get("hf://org/net")
    assert constants.HF_HUB_DISABLE_TELEMETRY


@pytest.mark.network
def test_the_real_hub(get):
    path = get("hf://timm/resnet18.a1_in1k")
    assert safetensors.numpy.load_file(path / "model.safetensors")["fc.weight"].shape == (1000, 512)


def test_a_branch_is_asked_for_its_commit_and_a_commit_is_not(hub, get, monkeypatch):
    branch, commit = "hf://org/net/model.safetensors", f"hf://org/net@{hub.first}/model.safetensors"
    get(branch), get(commit)
    hub.requests.clear()
    get(branch, network="download"), get(commit, network="download")
    assert len(hub.requests) == 1

    hub.sent.clear()
    hub.push("main", {"model.safetensors": weights(), "README.md": b"a better card"})
    assert get(branch, network="download").read_bytes() == weights()
    assert len(weights()) not in hub.sent
    hub.push("main", {"model.safetensors": weights(2)})
    assert get(branch, network="download").read_bytes() == weights(2)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    get(branch, activity=(activity := Activity()), network="download")
    assert "HF_HUB_OFFLINE is set" in activity.warnings[0].message
