"""The card's snippets run as printed, a user's own card is kept, and a release goes to the Hub and back."""

import json
import os
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard

from tests.checkpoint_files import state_dict
from tests.formats.gguf.models import save as save_llama
from tests.project import REPOSITORY, Project
from tests.release.cards import blocks_in, front_matter, run_card
from tests.release.releasing import add_net, make_key, release
from tests.release.test_licenses import APACHE, add, card, quick_report, write  # noqa: F401
from weightsmith.errors import WeightsmithError
from weightsmith.formats import registry
from weightsmith.formats.safetensors import SafetensorsFormat
from weightsmith.release.verify.folder import verify_release

ODD_NAME = "a \"b' ```\n```{x}$(y).pt"
NET = """
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torch.nn.Sequential()
            self.conv.add_module("Conv2d", torch.nn.Conv2d(3, 2, 3))

        def forward(self, image):
            return self.conv(image)

        def twice(self, image):
            return 2 * self.conv(image)
"""
COPY = [sys.executable, "-c", "import shutil, sys; shutil.copy(*sys.argv[1:])", "{input}", "{output}"]


def test_each_weights_format_is_loaded_by_its_snippet(project):
    artifacts = {
        "odd": {"format": "torch", "file": ODD_NAME, "envelope": {"weights": "a/b"}},
        "safe": {"format": "safetensors"},
        "shards": {"format": "safetensors", "shard_size": 100},
        "sparse": {"format": "sparse", "encoding": "csr"},
        "bins": {"format": "bins"},
    }
    files = {"w.bin": "odd", "s/": "shards", "raw": "bins", "x/": "sparse"}
    add_net(project, artifacts=artifacts | {"web": {"format": "bundle", "files": files}})
    loaded = [each.get("state_dict") or each["tensors"] for each in run_card(release(project))]
    assert len(loaded) == len(artifacts) + len(files)
    for tensors in loaded:
        torch.testing.assert_close(
            {name: torch.as_tensor(each) for name, each in tensors.items()}, state_dict()
        )


@pytest.mark.slow
def test_each_graph_format_is_loaded_by_its_snippet(project):
    project.write("net.py", NET)
    keys = {"source": "model", "model": {"_target_": "net.Net"}}
    inputs = {"image": {"shape": [1, 3, 4, 4]}}
    artifacts = {name: {"format": name} for name in ("onnx", "pt2", "torchscript", "tkdnn", "torch", "m2m")}
    artifacts["copy"] = {"format": "command", "from": "onnx", "run": COPY, "file": "copy.onnx"}
    project.recipe("one", keys | {"inputs": inputs, "outputs": ["map"], "artifacts": artifacts})
    graphs = {"once": {"inputs": inputs}, "twice": {"inputs": inputs, "call": "twice"}}
    bundle = {"format": "bundle", "files": {"graphs": "onnx"}}
    project.recipe("two", keys | {"graphs": graphs, "artifacts": {"onnx": {"format": "onnx"}, "web": bundle}})
    project.doit("release", "release.version=1")
    onnx, pt2, traced, tkdnn, plain, m2m, copy, *several = run_card(project / "releases/1")

    image, state = torch.randn(1, 3, 4, 4), plain["state_dict"]
    expected = torch.conv2d(image, state["conv.Conv2d.weight"], state["conv.Conv2d.bias"])

    def run(session):
        return torch.from_numpy(session.run(None, {"image": image.numpy()})[0])

    results = [run(onnx["session"]), run(copy["session"]), pt2["model"](image), traced["model"](image)]
    for each in several:
        results += [run(each["once_session"]), run(each["twice_session"]) / 2]
    torch.testing.assert_close(results, [expected] * 8)
    assert np.array_equal(tkdnn["layers"]["conv-Conv2d"][-2:], state["conv.Conv2d.bias"])
    assert m2m["state_dict"]["conv.M2MSparseConv.B"].shape == (1, 2, 1, 1)
    text = (project / "releases/1/README.md").read_text()
    assert "- Input `image` of `twice`: float32 `[1, 3, 4, 4]`" in text
    assert "- Output `map`: float32 `[1, 2, 2, 2]`" in text


@pytest.mark.slow
def test_a_kinds_folders_are_loaded_by_their_snippets_and_can_be_uploaded_alone(project):
    model = save_llama(project.root, num_hidden_layers=3)
    write(project / "hf", APACHE | card(license="apache-2.0", metrics=["f1"]))
    unchecked = {"check": {"run": False}}
    artifacts = {
        "half": {"format": "native", "variant": "a"},
        "onnx": {"format": "onnx"},
        "f": {"format": "gguf"},
    }
    artifacts = {name: options | unchecked for name, options in artifacts.items()}
    project.recipe("m", {"source": {"path": "hf"}, "kind": "transformers", "artifacts": artifacts})
    project.doit("release", "release.version=1")
    folder = project / "releases/1"
    native, onnx, beside, gguf = run_card(folder)
    ids = native["tokenizer"]("a b", return_tensors="pt").input_ids
    torch.testing.assert_close(native["model"](ids).logits, model(ids).logits)
    assert beside["tokenizer"]("a b").input_ids == ids[0].tolist()
    assert onnx["session"].get_inputs()[0].name == "input_ids" and gguf["reader"].tensors
    assert type(model).from_pretrained(folder, subfolder="m/half", variant="a").config.num_hidden_layers == 3
    assert "- 3 inputs `past_key_values.N.key`: float32" in (folder / "README.md").read_text()
    stated = {"license": "apache-2.0", "library_name": "transformers", "pipeline_tag": "text-generation"}
    assert front_matter(folder) == stated
    for name in ("half", "onnx"):
        assert front_matter(folder / "m" / name) == {"license": "apache-2.0"}
        assert (folder / "m" / name / "NOTICE").read_bytes() == APACHE["NOTICE"]


@pytest.mark.slow
def test_a_commands_file_is_loaded_as_its_check_loads_it(project, monkeypatch):
    project.write(
        "opening.py",
        """
        import torch

        def load(path, scale):
            state = torch.load(path)
            return lambda x: scale * torch.nn.functional.linear(x, state["weight"], state["bias"])
        """,
    )
    copy = {"format": "command", "from": "plain", "run": COPY, "file": "a.own"}
    artifacts = {
        "plain": {"format": "torch"},
        "own": copy | {"load": {"_target_": "opening.load", "scale": 1}},
    }
    model = {"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 3}
    keys = {"source": "model", "model": model, "inputs": {"x": {"shape": [1, 2]}}}
    project.recipe("net", keys | {"artifacts": artifacts})
    project.doit("release", "release.version=1")
    monkeypatch.syspath_prepend(project.root)
    plain, own = run_card(project / "releases/1")
    assert torch.equal(own["run"](torch.zeros(2)), plain["state_dict"]["bias"])


def test_a_plugin_gives_its_own_snippet(project, monkeypatch):
    add_net(project, artifacts={"a": {"format": "safetensors"}})
    snippet = classmethod(lambda cls, path, details: f"size = len(open({path!r}, 'rb').read())")
    monkeypatch.setattr(SafetensorsFormat, "snippet", snippet)
    monkeypatch.setattr("weightsmith.formats.snippets.BUILT_IN", registry.BUILT_IN.keys() - {"safetensors"})
    folder = release(project)
    assert run_card(folder)[0]["size"] == (folder / "net/a.safetensors").stat().st_size


def test_the_users_card_wins_however_it_is_saved(project):
    add(project, "m", card(license="other", license_name="theirs", tags=["a"], pipeline_tag="fill-mask"))
    text = "---\n# Ours\nlicense: mit\ntags: [b]\n---\n# Größe\n\nOur text.\n"
    cards = []
    for encoding, ending in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        write(project.root, {"card.md": text.replace("\n", ending).encode(encoding)})
        folder = release(project, "release.card=card.md", f"release.dir={encoding}")
        cards.append((folder / "README.md").read_bytes().decode())
    assert len(set(cards)) == 1 and cards[0].startswith("---\n# Ours\nlicense: mit\ntags: [b]\n")
    assert "\n# Größe\n\nOur text.\n" in cards[0] and "\n## Release `1.0`" in cards[0]
    expected = {"license": "mit", "tags": ["b"], "pipeline_tag": "fill-mask", "library_name": "safetensors"}
    assert front_matter(folder) == expected


def test_the_last_card_can_be_the_next_ones_and_only_a_persons_changes_stay(project):
    add(project, "m", card(license="mit", tags=["a"]))
    project.write("card.md", "---\n{language: en}\n---\n# Ours\n")
    last = (release(project, "release.card=card.md") / "README.md").read_text()
    again = release(project, "release.card=releases/1.0/README.md", "release.dir=again")
    assert (again / "README.md").read_text() == last

    project.write("card.md", last.replace("- a\n", "- b\n") + "\nThanks.\n")
    # The library drops the front matter's comments.
    ModelCard.load(project / "card.md").save(project / "card.md")
    add(project, "m", card(license="apache-2.0", tags=["c"]))
    folder = release(project, "release.card=card.md", version="2")
    expected = {"language": "en", "license": "apache-2.0", "tags": ["b"], "library_name": "safetensors"}
    assert front_matter(folder) == expected
    text = (folder / "README.md").read_text()
    assert re.findall("# Ours|Release `.*`|Thanks", text) == ["# Ours", "Release `2`", "Thanks"]

    old = REPOSITORY / "tests/compatibility/e84fd08/releases/1.0/README.md"
    text = (release(project, f"release.card={old}", version="3") / "README.md").read_text()
    assert re.findall("Release `.*`", text) == ["Release `3`"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "card.md does not exist"),
        ("---\nlicense: mit\n\ttags: a\n---\n", "not valid YAML: line 3"),
        ("---\n- a\n---\n", "must be a mapping"),
        ("---\nlicense: mit\n# Title\n", "has no end"),
        ("---\na: 1\na: 2\n---\n", "'a' twice"),
        ("---\nmodel-index: [{}]\n---\n", "huggingface_hub can't read"),
        ("Größe".encode("latin-1"), "not UTF-8"),
        ("<!-- weightsmith:end -->\n", "both or neither"),
    ],
)
def test_a_bad_card_is_refused_before_anything_is_built(project, content, message):
    add(project, "m", {})
    if content:
        write(project.root, {"card.md": content})
    with pytest.raises(WeightsmithError, match=f"release.card: .*{message}"):
        release(project, "release.card=card.md")
    assert not (project / "artifacts").exists()


def test_a_copy_from_the_hub_verifies(project, tmp_path):
    add(project, "m", APACHE)
    key = make_key(project / "key.pem")
    folder = release(project, "release.sign.key=key.pem")
    write(folder, {".gitattributes": "", ".cache/huggingface/download/README.md.metadata": ""})
    assert verify_release(folder, key).signature == "trusted" and not verify_release(folder).problems

    snapshot = tmp_path / f"models--org--m/snapshots/{'a' * 40}"
    shutil.copytree(folder, snapshot, copy_function=os.symlink)
    assert verify_release(snapshot, key).signature == "trusted" and not verify_release(snapshot).problems
    write(folder, {"m/LICENSE": "Other"})
    assert [problem.path for problem in verify_release(snapshot).problems] == ["m/LICENSE", "model.sig"]


@pytest.mark.slow
def test_the_manuals_task_uploads_only_when_it_is_asked_to(project, tmp_path):
    page = (REPOSITORY / "docs/reference/releases.md").read_text(encoding="utf-8")
    project.append("dodo.py", "\n" + next(block for block in blocks_in(page) if "task_upload" in block))
    add(project, "m", APACHE)
    project.write("card.md", "# Ours\n")
    log = tmp_path / "uploads"
    stand_in = f"#!{sys.executable}\nimport json, sys\njson.dump(sys.argv[1:], open({str(log)!r}, 'w'))\n"
    Project(tmp_path / "bin").write("hf", stand_in).chmod(0o755)
    env = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    project.doit(env=env)
    assert not log.exists() and not (project / "releases").exists()
    project.doit("upload", "repo=org/m", "release.version=1.10", "release.card=card.md", env=env)
    assert json.loads(log.read_text()) == ["upload", "org/m", "releases/1.10", ".", "--delete", "*"]
    (project / "card.md").unlink()
    project.weightsmith("reproduce", "releases/1.10")
