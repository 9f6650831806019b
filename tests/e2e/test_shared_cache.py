import shutil

import pytest

from tests.checkpoint_files import save_checkpoint
from tests.project import Project
from tests.servers.ports import closed_port
from tests.servers.seaweed import SECRET, s3_environment, use_s3
from tests.servers.web import Web, serving
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.errors import WeightsmithError
from weightsmith.storage.remote.store import RemoteStore

TASKS = ("net:half", "net:body", "net:bins")
BUILT, RESTORED = (dict.fromkeys(TASKS, outcome) for outcome in ("built", "restored"))


@pytest.fixture
def colleague(weights_project, tmp_path_factory):
    """Makes another checkout of the project, in which nothing is built."""

    def checkout():
        folder = tmp_path_factory.mktemp("colleague") / "project"
        shutil.copytree(weights_project.root, folder, ignore=shutil.ignore_patterns("artifacts", ".*"))
        return Project(folder)

    return checkout


@pytest.fixture
def shared(weights_project, tmp_path):
    weights_project.write("conf/config.yaml", f"project: {{cache: {{remote: '{tmp_path / 'shared'}'}}}}")
    return tmp_path / "shared"


@pytest.fixture
def s3(endpoint, monkeypatch):
    use_s3(monkeypatch, endpoint)
    return endpoint


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def spoil(folder, pattern):
    """Change a byte of each file, and keep its size."""
    for path in folder.glob(pattern):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def test_a_colleague_fetches_what_was_built_and_builds_what_differs(weights_project, shared, colleague):
    weights_project.doit()
    other = colleague()
    assert other.weightsmith("status", "net:half").output.count("can be restored") == 1
    assert other.doit().outcomes == RESTORED
    assert other.artifacts() == weights_project.artifacts()

    before, other = files_in(shared), colleague()
    save_checkpoint(other / "net.ckpt", head=1)
    assert other.doit("project.cache.push=false").outcomes == BUILT | {"net:body": "restored"}
    assert files_in(shared) == before


@pytest.mark.parametrize("pattern", ["v1/blobs/*/*", "v1/entries/*/*/*"])
def test_corrupt_files_are_a_warning_and_the_next_push_mends_them(
    weights_project, shared, colleague, pattern
):
    weights_project.doit()
    sound = files_in(shared)
    spoil(shared, pattern)
    spoiled = files_in(shared)
    for push, afterwards in (("false", spoiled), ("true", sound)):
        other = colleague()
        run = other.doit(f"project.cache.push={push}")
        assert run.outcomes == BUILT
        assert "corrupt" in run.output
        assert other.artifacts() == weights_project.artifacts()
        assert files_in(shared) == afterwards


@pytest.mark.slow
def test_cache_push_and_doit_a_fill_and_mend_the_cache(weights_project, shared):
    weights_project.doit("project.cache.remote=null")
    weights_project.doit()
    assert not shared.exists()
    assert "3 artifacts; 0 there already" in weights_project.weightsmith("cache", "push").output
    sound = files_in(shared)
    assert "0 artifacts; 3 there already" in weights_project.weightsmith("cache", "push").output
    for command in (("weightsmith", "cache", "push"), ("doit", "-a")):
        spoil(shared, "v1/blobs/*/*")
        weights_project.run(*command)
        assert files_in(shared) == sound

    shutil.rmtree(shared)
    (weights_project / "artifacts/net/body.safetensors").write_bytes(b"edited")
    assert "2 artifacts; 0 there already, 1 stale" in weights_project.weightsmith("cache", "push").output
    assert (
        "read-only"
        in weights_project.weightsmith("cache", "push", "project.cache.push=false", ok=False).output
    )


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_concurrent_writers_leave_a_sound_cache(colleague, tmp_path, request, kind):
    if kind == "s3":
        request.getfixturevalue("s3")
    setting = f"project.cache.remote={'s3://private/together' if kind == 's3' else tmp_path / 'shared'}"
    writers = [colleague() for _ in range(2)]
    for process in [writer.start("doit", "-n", "2", setting) for writer in writers]:
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0 and "shared cache" not in output, output
    reader = colleague()
    assert reader.doit(setting).outcomes == RESTORED
    assert all(writer.artifacts() == reader.artifacts() for writer in writers)


def test_an_unreachable_cache_is_one_warning(colleague, tmp_path):
    (tmp_path / "file").touch()
    with closed_port() as port, serving(Web()) as empty:
        for settings in (
            [f"project.cache.remote=http://me:hunter2@127.0.0.1:{port}/cache"],
            [f"project.cache.remote={empty.url}/misspelled", "project.cache.push=false"],
            [f"project.cache.remote={tmp_path / 'file'}"],
            ["project.cache.remote=s4://bucket"],
        ):
            run = colleague().doit("-n", "2", "project.strict=true", *settings)
            assert run.outcomes == BUILT and "cache-unavailable: the shared cache" in run.output
            assert run.output.count("the shared cache") == 1, run.output
            assert "hunter" not in run.output


def test_a_web_server_that_lists_folders_is_a_read_only_cache(weights_project, shared, colleague):
    weights_project.doit()
    with serving(Web()) as web:
        web.files = files_in(shared)
        run = colleague().doit(f"project.cache.remote={web.url}")
    assert run.outcomes == RESTORED
    assert "shared cache" not in run.output


@pytest.mark.slow
def test_s3_holds_sources_and_results(weights_project, colleague, s3):
    bucket, setting = RemoteStore("s3://private"), "project.cache.remote=s3://private/cache"
    bucket.upload("runs/net.ckpt", weights_project / "net.ckpt")
    (weights_project / "net.ckpt").unlink()
    settings = (setting, "net.source.path=s3://private/runs/net.ckpt")
    assert weights_project.doit(*settings).outcomes == BUILT

    digest = weights_project.manifest("net:body")["files"][0]["blake3"]
    blob = f"cache/v1/blobs/{digest[:2]}/{digest}"
    sound = bucket.read(blob)
    bucket.write(blob, sound[::-1])
    for key, afterwards in (("reader", sound[::-1]), ("writer", sound)):
        other = colleague()
        run = other.doit(*settings, env=s3_environment(s3, key))
        assert run.outcomes == RESTORED | {"net:body": "built"}
        assert ("corrupt" in run.output, "access is denied" in run.output) == (True, key == "reader")
        assert SECRET not in run.output
        assert other.artifacts() == weights_project.artifacts()
        assert bucket.read(blob) == afterwards


def test_a_large_file_goes_through_s3_in_parts(s3, tmp_path):
    content = b"".join(number.to_bytes(4) * 1000 for number in range(5000))
    (tmp_path / "in").write_bytes(content)
    store = RemoteStore("s3://private/large")
    store.upload("file", tmp_path / "in")
    store.download("file", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == content


def test_without_credentials_only_a_public_bucket_is_read(s3, tmp_path, monkeypatch):
    checkpoint = save_checkpoint(tmp_path / "net.ckpt")
    for bucket in ("public", "private"):
        RemoteStore(f"s3://{bucket}").upload("run/net.ckpt", checkpoint)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    downloads = Downloads(tmp_path)
    folder = downloads.locate("s3://public/run", None, Activity())
    assert files_in(folder) == {"net.ckpt": checkpoint.read_bytes()}
    for url, message in (("private/run/net.ckpt", "denied.*AWS_ACCESS_KEY_ID"), ("public/x.pt", "not there")):
        with pytest.raises(WeightsmithError, match=message):
            downloads.locate(f"s3://{url}", None, Activity())
