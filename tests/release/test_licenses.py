"""The source's licence travels with a release, and the card's front matter says only what is true."""

import hashlib
import json

import fsspec
import numpy as np
import pytest
from safetensors.numpy import save

from tests.engine.downloads.conftest import hub, no_pauses, web  # noqa: F401
from tests.release.cards import front_matter
from tests.release.releasing import built, contents, manifest_of, release, reseal
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import find_kind_files
from weightsmith.engine.sources.opening import OpenSource
from weightsmith.engine.sources.origins import OriginFinder
from weightsmith.errors import WeightsmithError
from weightsmith.release.inputs import InputFinder
from weightsmith.release.verify.folder import verify_release
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import Source
from weightsmith.storage.model_cards import converted_card
from weightsmith.storage.side_files import is_license

WEIGHTS = save({"fc.weight": np.ones((2, 3), "f4")})
LORA = {
    "adapter_config.json": json.dumps(
        {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["fc"]}
    ),
    "adapter_model.safetensors": save(
        {
            "base_model.model.fc.lora_A.weight": np.ones((1, 3), "f4"),
            "base_model.model.fc.lora_B.weight": np.ones((2, 1), "f4"),
        }
    ),
}
HALF = {"half": {"format": "safetensors", "dtype": "float16"}}
APACHE = {"LICENSE": b"Apache", "NOTICE": b"Ours", "README.md": b"---\nlicense: apache-2.0\n---\n"}


@pytest.fixture(autouse=True)
def quick_report(monkeypatch):
    """Drawing the report takes most of a small release's time."""
    monkeypatch.setattr("weightsmith.release.assemble.documents.render_page", lambda models, version: b"")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def add(project, name, files, path=None, artifacts=HALF, **source):
    write(project / name, {"model.safetensors": WEIGHTS} | files)
    project.recipe(name, {"source": {"path": path or name} | source, "artifacts": artifacts})


def card(**keys):
    return {"README.md": f"---\n{json.dumps(keys)}\n---\n"}


def licenses(folder):
    assert not verify_release(folder).problems
    return {name: (folder / name).read_bytes() for name in manifest_of(folder)["licenses"]}


def test_the_names_of_licences():
    names = ["LICENCE", "license.md", "LICENSE.MIT", "COPYING.LESSER", "LICENSE-MODEL", "MODEL_LICENSE.txt"]
    names += [
        "USE_POLICY.md",
        "Notice",
        "THIRD_PARTY_NOTICES.txt",
        "LICENSE-DATA.txt",
        "Open Model License.pdf",
    ]
    others = [
        "license_plate_classes.txt",
        "license.key",
        "license.py",
        "notice.png",
        "LICENSE.bak",
        "LICENSE.old",
        "notice_to_team.txt",
        "noticeable",
    ]
    assert [name for name in names + others if is_license(name)] == names


@pytest.mark.parametrize("path", ["m", "m/model.safetensors", "m/original/model.safetensors"])
def test_it_goes_to_each_folder_that_may_be_uploaded(project, path):
    files = APACHE | {"original/model.safetensors": WEIGHTS}
    add(project, "m", files, path, HALF | {"bins": {"format": "bins"}})
    folder = release(project)
    places = ("", "m/", "m/bins/")
    assert licenses(folder) == {at + name: APACHE[name] for at in places for name in ("LICENSE", "NOTICE")}
    assert front_matter(folder) == {"license": "apache-2.0", "library_name": "safetensors"}


@pytest.mark.parametrize(
    ("place", "beside", "expected"),
    [
        (".", [], {"LICENSE-MODEL"}),
        ("vendor", ["setup.py"], {"LICENSE-MODEL"}),
        ("vendor", ["requirements.txt", "train.py"], {"LICENSE-MODEL"}),
        ("../Downloads", [], set()),
        ("weights", [], {"LICENSE", "LICENSE-MODEL"}),
    ],
)
def test_a_licence_of_code_or_a_stray_one_is_not_claimed(project, place, beside, expected):
    write(project.root, {"LICENSE": "The project's"})
    names = ["LICENSE", "LICENSE-MODEL", *beside]
    write(project / place, {"a.safetensors": WEIGHTS} | dict.fromkeys(names, "text"))
    project.recipe("m", {"source": {"path": f"{place}/a.safetensors"}, "artifacts": HALF})
    folder = release(project)
    assert licenses(folder) == {at + name: b"text" for at in ("", "m/") for name in expected}
    assert "license" not in front_matter(folder)


def test_each_model_keeps_its_own_and_the_top_says_what_holds_for_all(project):
    add(
        project,
        "a",
        {"LICENSE": "A"} | card(license="mit", language=["no", "en"], extra_gated_prompt="Agree"),
    )
    add(project, "b", {"LICENSE": "B"} | card(license="Apache-2.0", language="no", base_model="org/base"))
    folder = release(project)
    assert licenses(folder) == {"a/LICENSE": b"A", "b/LICENSE": b"B"}
    assert front_matter(folder) == {"language": ["no"], "library_name": "safetensors"}
    text = (folder / "README.md").read_text()
    assert "License: mit, [a/LICENSE](a/LICENSE)" in text and "License: apache-2.0, [b/LICENSE]" in text


def test_what_stays_true_of_the_sources_card(project):
    stays = {
        "license": "other",
        "license_name": "ours",
        "pipeline_tag": "fill-mask",
        "base_model": "org/base",
    }
    stays |= {
        "extra_gated_prompt": "Agree",
        "extra_gated_fields": {"Use": {"type": "select", "options": ["a"]}},
    }
    changes = {"tags": ["gguf", "legal"], "datasets": ["imdb", "/data/x"], "license_link": "./LICENSE.txt"}
    goes = {"model-index": [{"name": "m"}], "widget": [{"text": "a"}], "library_name": "keras"}
    text = card(**stays, **changes, **goes)["README.md"].replace("\n", "\r\n")
    add(project, "m", {"README.md": text.encode("utf-8-sig"), "LICENSE.txt": "Ours"})
    changed = {"tags": ["legal"], "datasets": ["imdb"], "license_link": "LICENSE.txt"}
    assert front_matter(release(project)) == stays | changed | {"library_name": "safetensors"}


def test_a_licence_in_a_broken_card_is_not_lost_in_silence(project):
    add(project, "m", {"README.md": "---\nlicense: mit\ntags: [a\n---\n"})
    with pytest.raises(WeightsmithError, match=r"README\.md of m names a licence.*not valid YAML"):
        release(project)


@pytest.mark.parametrize(
    ("adapter", "expected"),
    [
        (card(base_model="models/m"), {"license": "apache-2.0"}),
        (card(base_model="org/m"), {"license": "apache-2.0", "base_model": "org/m"}),
        (card(license="cc-by-nc-4.0") | {"LICENSE": "NC"}, {}),
        ({"LICENSE": "NC"}, {}),
    ],
)
def test_an_adapter_and_its_base_both_count(project, adapter, expected):
    write(project / "tuned", LORA | adapter)
    write(project / "models/m", APACHE | {"model.safetensors": WEIGHTS})
    project.recipe("m", {"source": {"path": "models/m", "lora": "tuned"}, "artifacts": HALF})
    folder = release(project)
    found = licenses(folder)
    assert found["m/LICENSE"] == b"Apache"
    assert found.get("m/LICENSE-adapter") == (b"NC" if "LICENSE" in adapter else None)
    if "base_model" in expected:
        expected = expected | {"base_model_relation": "finetune"}
    assert front_matter(folder) == expected | {"library_name": "safetensors"}


def test_it_passes_through_another_recipes_artifact(project):
    add(project, "m", APACHE)
    release(project, version="0")
    project.recipe("n", {"source": {"path": "artifacts/m/half.safetensors"}, "artifacts": HALF})
    folder = release(project, "release.include=[n]")
    assert licenses(folder)["n/LICENSE"] == b"Apache" and front_matter(folder)["license"] == "apache-2.0"


@pytest.mark.slow
def test_a_changed_licence_is_never_shipped_stale_and_reproduce_sees_it(project, monkeypatch):
    monkeypatch.undo()
    add(project, "m", APACHE)
    folder = release(project)
    project.weightsmith("reproduce", folder)
    write(project / "m", {"LICENSE": "MIT"} | card(license="mit"))
    with pytest.raises(WeightsmithError, match="exists with other content"):
        release(project)
    assert licenses(release(project, version="2"))["m/LICENSE"] == b"MIT"
    report = json.loads(project.weightsmith("reproduce", folder, "--json", ok=False).output)
    assert report["documents"] == ["m/LICENSE", "README.md"]

    (folder / "LICENSE").write_text("Forged")
    reseal(folder)
    assert "no recipe makes 'LICENSE'" in project.weightsmith("reproduce", folder, ok=False).output


@pytest.mark.parametrize("tail", ["", "@main/fp32/model.safetensors"])
def test_from_the_hub_it_is_of_the_weights_commit(project, hub, tail):  # noqa: F811
    files = {"model.safetensors": WEIGHTS, "fp32/model.safetensors": WEIGHTS, "other/LICENSE": b"Other"}
    hub.push("main", files | APACHE)
    project.recipe("m", {"source": {"path": f"hf://org/net{tail}"}, "artifacts": HALF})
    folder = release(project)
    assert licenses(folder) == {
        at + name: APACHE[name] for at in ("", "m/") for name in ("LICENSE", "NOTICE")
    }
    relation = {"base_model": "org/net", "base_model_relation": "quantized"}
    assert front_matter(folder) == relation | {"license": "apache-2.0", "library_name": "safetensors"}
    hub.push("main", files | APACHE | {"LICENSE": b"New"})
    assert licenses(release(project, version="2"))["LICENSE"] == b"New"


@pytest.mark.parametrize("url", ["hf://org/net", "hf://org/net/model.safetensors"])
def test_with_a_kind_the_builds_download_serves(project, hub, url):  # noqa: F811
    hub.push("main", APACHE | {"model.safetensors": WEIGHTS, "config.json": b"{}"})
    spec = ModelSpec(Source(url), {"name": "transformers"})
    downloads = Downloads(project.root)
    source = OpenSource(spec.source, project.root, downloads, Activity())
    find_kind_files(spec, source, project.root, downloads, Activity())
    hub.requests.clear()
    origin = OriginFinder(spec, source, project.root).find("checkpoint", url)
    assert list(origin.licenses) == ["LICENSE", "NOTICE"] and not hub.requests


def test_from_a_web_server_and_while_it_is_down(project, web):  # noqa: F811
    web.files |= APACHE
    project.recipe("m", {"source": {"path": web.net}, "artifacts": HALF})
    first = contents(release(project))
    assert (first["m/LICENSE"], first["m/NOTICE"]) == (b"Apache", b"Ours")
    web.faults += [503] * 100
    assert contents(release(project)) == first
    for answer in (project / ".weightsmith/licenses").iterdir():
        answer.unlink()
    with pytest.raises(WeightsmithError, match=r"licence of http.* could not be looked up.*HTTP 503"):
        release(project)


def test_a_pinned_download_brings_its_licence_for_a_later_release(project, web):  # noqa: F811
    web.files |= APACHE
    pin = hashlib.sha256(web.files["net.safetensors"]).hexdigest()
    project.recipe("m", {"source": {"path": web.net, "sha256": pin}, "artifacts": HALF})
    built(project, tasks=["m"])
    web.requests.clear()
    assert licenses(release(project))["m/LICENSE"] == b"Apache" and not web.requests


def test_a_download_that_code_reads_is_listed_only_by_its_url(project, web, monkeypatch):  # noqa: F811
    project.recipe("m", {"source": {"path": web.net}, "artifacts": HALF})
    built(project, tasks=["m"])
    [copy] = (project / ".weightsmith/downloads").rglob("net.safetensors")
    project.write("table.txt", "1")
    reads = {f"read:{name}": "digest" for name in (copy.relative_to(project.root), "table.txt")}
    monkeypatch.setattr(InputFinder, "_recorded_facts", lambda self, plans: reads)
    inputs = manifest_of(release(project))["models"]["m"]["inputs"]
    assert [[file["path"] for file in inputs[key]] for key in ("sources", "data")] == [
        [web.net],
        ["table.txt"],
    ]


def test_a_link_to_a_checkpoint_brings_its_licence(project):
    add(project, "m", {"LICENSE": "Apache"} | card(license="Apache 2.0"), path="links/best.safetensors")
    (project / "links").mkdir()
    (project / "links/best.safetensors").symlink_to("../m/model.safetensors")
    folder = release(project)
    assert licenses(folder)["LICENSE"] == b"Apache" and front_matter(folder)["license"] == "apache-2.0"


def test_from_object_storage(project, tmp_path):
    store, top = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    store.pipe({f"{top}/{name}": data for name, data in (APACHE | {"a.safetensors": WEIGHTS}).items()})
    project.recipe("m", {"source": {"path": f"memory:/{top}/a.safetensors"}, "artifacts": HALF})
    folder = release(project)
    store.rm(top, recursive=True)
    assert licenses(folder)["m/NOTICE"] == b"Ours" and front_matter(folder)["license"] == "apache-2.0"


def test_the_card_in_a_kinds_folder_drops_what_a_conversion_makes_false(tmp_path):
    assert converted_card(APACHE["README.md"], is_fine_tuned=False) == APACHE["README.md"]
    source = (
        b"---\nlicense: mit\nlibrary_name: keras\nmetrics: [f1]\nextra_gated_prompt: Agree\n---\n# Theirs\n"
    )
    for is_fine_tuned, kept in ((False, {"license": "mit"}), (True, {})):
        content = converted_card(source, is_fine_tuned)
        (tmp_path / "README.md").write_bytes(content)
        assert front_matter(tmp_path) == kept | {"extra_gated_prompt": "Agree"}
        assert content.endswith(b"may not hold for these files.\n\n# Theirs\n")
