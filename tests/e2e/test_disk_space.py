"""A large artifact is stored once, and one that can't fit is refused. `large` counts 100 bytes as large."""

import os
import shutil

import pytest

from tests.checkpoint_files import MODEL_KEYS
from tests.e2e.faults import assert_manifests_are_true, debris
from tests.project import DODO

LARGE = "import weightsmith.storage.sharing\nweightsmith.storage.sharing.LARGE_BYTES = 100\n"
HALF = "artifacts/net/half.pt"
# As a metric, it edits the published artifact while its checks run again.
MEDDLE = """
import os

def score(model):
    if os.path.exists("meddle"):
        os.remove("meddle")
        with open("artifacts/net/half.pt", "r+b") as file:
            file.write(b"XX")
    model(__import__("torch").ones(2, 4))
    return 1.0
"""


@pytest.fixture
def large(weights_project):
    weights_project.write("dodo.py", LARGE + DODO)
    return weights_project


def is_linked(project, name):
    """Whether the file's only other name is in the cache."""
    blobs = (project / ".weightsmith/cache/v1/blobs").glob("*/*")
    return (project / name).stat().st_nlink == 2 and any(map((project / name).samefile, blobs))


def edit(path):
    with open(path, "r+b") as file:
        file.write(b"XX")


def assert_nothing_is_read(project, *arguments):
    """The next build trusts the stamps. One that looked at any content would save its record anew."""

    def records():
        return {path: path.stat().st_mtime_ns for path in (project / ".weightsmith/records").rglob("*.*")}

    before = records()
    assert project.doit(*arguments).outcomes == {}
    assert records() == before and not debris(project)


@pytest.mark.slow
def test_an_artifact_and_the_cache_share_one_file(large):
    large.doit()
    built, mode = large.artifacts(), (large / HALF).stat().st_mode
    assert is_linked(large, HALF) and is_linked(large, "artifacts/net/bins/index.json")
    assert_nothing_is_read(large)

    large.doit("net:half", "net.artifacts.half.dtype=bfloat16")
    assert large.doit().outcomes == {"net:half": "restored"}
    (large / HALF).chmod(0o700)
    shutil.rmtree(large / "artifacts")
    assert set(large.doit().outcomes.values()) == {"restored"}
    assert large.artifacts() == built and is_linked(large, HALF) and (large / HALF).stat().st_mode == mode

    renamed = "net.artifacts.half.file=other.pt"
    assert large.doit(renamed).outcomes["net:half"] == "restored"
    assert is_linked(large, "artifacts/net/other.pt")
    assert_nothing_is_read(large, renamed)


def test_an_edit_reaches_no_other_artifact_and_never_comes_back(large):
    twin = {"format": "torch", "dtype": "float16"}
    large.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": {"half": twin, "twin": twin}})
    large.doit("release", "release.version=1")
    built = large.artifacts()
    assert is_linked(large, HALF) and built["net/half.pt"] == built["net/twin.pt"]

    edit(large / HALF)
    for other in ("artifacts/net/twin.pt", "releases/1/net/half.pt"):
        assert (large / other).read_bytes() == built["net/half.pt"]
    assert "cache" not in large.weightsmith("status", ok=None).output
    shutil.rmtree(large / "artifacts")
    assert large.doit("net:half").outcomes == {"net:half": "built"}
    assert (large / HALF).read_bytes() == built["net/half.pt"] and is_linked(large, HALF)


@pytest.mark.slow
def test_checking_again_makes_no_copy_and_notices_an_edit_meanwhile(model_project):
    project = model_project
    project.write("dodo.py", LARGE + DODO)
    project.write("meddling.py", MEDDLE)
    project.doit("net:half")
    written = project.written()["net/half.pt"]
    metric = "net.artifacts.half.check.metric={_target_: meddling.score, max_drop: %s}"
    assert project.doit("net:half", metric % 0.1).outcomes == {"net:half": "checked"}
    assert project.written()["net/half.pt"] == written and is_linked(project, HALF)
    assert_nothing_is_read(project, "net:half", metric % 0.1)

    project.write("meddle", "")
    assert project.doit("net:half", metric % 0.2).outcomes == {"net:half": "built"}
    assert_manifests_are_true(project)


def test_links_take_none_of_the_caches_size(large):
    large.doit("net:half")
    size = (large / HALF).stat().st_size
    assert f"linked   {size / 1000:.2f} kB more" in large.weightsmith("cache", "info").output
    assert "size     0 B" in large.weightsmith("cache", "prune", "--max-size", "0").output
    assert_nothing_is_read(large, "net:half")
    shutil.rmtree(large / "artifacts")
    assert "0 results in 0 files" in large.weightsmith("cache", "prune", "--max-size", "0").output


def test_a_command_keeps_its_executable_bit_and_a_graph_its_own_files(large):
    write = "import os, sys; open(sys.argv[1], 'w').write('#' * 200); os.chmod(sys.argv[1], 0o755)"
    beside = "; open(sys.argv[1] + '.data', 'w').write('.' * 200)"
    artifacts = {
        name: {"format": "command", "file": name, "run": ["python", "-c", code, "{output}"]}
        for name, code in {"program": write, "graph": write.replace("#", "!") + beside}.items()
    }
    large.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts})
    large.doit()
    shutil.rmtree(large / "artifacts")
    assert set(large.doit().outcomes.values()) == {"restored"}
    assert is_linked(large, "artifacts/net/program") and os.access(large / "artifacts/net/program", os.X_OK)
    # onnx refuses to load external data that has a second name.
    assert (large / "artifacts/net/graph.data").stat().st_nlink == 1

    shutil.rmtree(large / "artifacts")
    shutil.rmtree(large / ".weightsmith")
    large.append("dodo.py", "import weightsmith.engine.cache as cache\ncache._MOST_STORED_TWICE = 300\n")
    large.doit()
    assert len(list((large / ".weightsmith/cache/v1/blobs").glob("*/*"))) == 1


def test_without_links_the_cache_has_a_copy(large):
    large.append(
        "dodo.py", "import os\ndef refuse(*_): raise OSError(18, 'cross-device')\nos.link = refuse\n"
    )
    assert "warning" not in large.doit().output
    edit(large / HALF)
    assert large.doit().outcomes == {"net:half": "restored"}


def test_an_artifact_that_cannot_fit_is_refused_before_the_model_is_loaded(model_project):
    project = model_project
    project.write("net.py", "raise SystemExit('it was loaded')")
    artifacts = {"full": {"format": "torch"}, "onnx": {"format": "onnx"}}
    project.recipe("net", {"source": {"path": "net.ckpt"}, **MODEL_KEYS, "artifacts": artifacts})
    small_disk = "shutil.disk_usage = lambda _: types.SimpleNamespace(total=1000, used=900, free=100)"
    project.append("dodo.py", f"import shutil, types\n{small_disk}\n")
    output = project.doit("--continue", ok=False).output
    assert "it takes at least 204 B, and its disk has 100 B free" in output and "at least 102 B" in output
    assert "project.artifacts_dir" in output and "it was loaded" not in output
    assert "it was loaded" in project.doit("net:full", "net.artifacts.full.keep=[head.*]", ok=False).output
