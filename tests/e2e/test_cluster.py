import shutil
from pathlib import Path

import numpy as np
import pytest

import weightsmith
from tests.checkpoint_files import LAYERS_CODE, MODEL_CODE, MODEL_KEYS, save_checkpoint
from tests.checkpoints.oracle import assert_same, network, weights_of
from tests.checkpoints.ranks import fsdp_state, save_ranks
from tests.e2e.test_arguments import answer, write_project
from tests.kinds.tiny import save, tokenizer
from tests.servers.dask_cluster import DaskCluster
from tests.servers.ports import closed_port, wait_until
from tests.servers.web import Web, serving

pytestmark = pytest.mark.slow

# Says where it runs, and waits to be killed the first time.
WAITING_COPY = """
import os, pathlib, shutil, sys, time
note = pathlib.Path(sys.argv[3])
if not note.exists():
    note.write_text(os.getcwd())
    time.sleep(600)
shutil.copy(sys.argv[1], sys.argv[2])
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    cluster = DaskCluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(running, tmp_path):
    """The scheduler, and `using(...)` to choose its workers."""

    def using(*names, env=None):
        for name in running.workers().keys() - set(names):
            running.kill(name)
        running.add_workers(*(set(names) - running.workers().keys()), env=env)
        return f"project.cluster.address={running.address}", f"project.cache.remote={running.shared}"

    running.using, running.shared = using, tmp_path / "shared"
    return running


def forget_all(project):
    for folder in ("artifacts", ".weightsmith"):
        shutil.rmtree(project / folder)


def entries(project):
    folder = project / ".weightsmith/cache/v1/entries"
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.json")}


def copying(project, *arguments, **keys):
    save_checkpoint(project / "net.ckpt")
    run = ["python", "copy_it.py", "{input}", "{output}", *map(str, arguments)]
    artifact = {"format": "command", "file": "copy.bin", "run": run, **keys}
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": {"copy": artifact}})


def test_a_kinds_files_and_samples_go_along(project, cluster):
    save(project / "hf", "BertModel")
    tokenizer().save_pretrained(project / "words")
    project.write("texts.txt", "One.\nAnd two.\n")
    keys = {"kind": {"name": "transformers", "files": "words"}, "samples": {"text": "texts.txt"}}
    half = {"format": "native", "dtype": "float16"}
    project.recipe("net", {"source": {"path": "hf"}, **keys, "artifacts": {"own": half}})
    assert "2 real samples" in project.doit(*cluster.using("a", "b")).output
    assert project.artifacts()["net/own/tokenizer.json"] == (project / "words/tokenizer.json").read_bytes()
    assert not project.doit().outcomes


@pytest.mark.filterwarnings("ignore")
def test_the_other_ranks_files_go_along(project, cluster):
    first, _ = save_ranks(project / "actor", 2, fsdp_state)
    artifacts = {"w": {"format": "torch", "file": "w.pt"}}
    project.recipe("net", {"source": {"path": f"actor/{first.name}"}, "artifacts": artifacts})
    project.doit(*cluster.using("a", "b"))
    assert_same(weights_of(project / "artifacts/net/w.pt"), network().state_dict())


def test_bytes_manifests_and_facts_equal_a_local_builds(project, cluster, tmp_path):
    project.write("conf/config.yaml", "project: {code: [., ../library]}")
    project.write("../library/layers.py", LAYERS_CODE)
    project.write("scale.txt", "2")
    extra = "\nprint('made in', __file__, hash('seed'), open('scale.txt').read())\n"
    project.write("net.py", MODEL_CODE + extra)
    np.save(project / "x.npy", np.arange(32, dtype=np.float32).reshape(8, 4) / 32)
    artifacts = {
        "half": {"format": "torch", "dtype": "float16"},
        "bins": {"format": "bins", "from": "half"},
        "onnx": {"format": "onnx", "exporter": "torchscript"},
    }
    with serving(Web()) as web:
        web.files["net.ckpt"] = save_checkpoint(tmp_path / "net.ckpt").read_bytes()
        keys = MODEL_KEYS | {"inputs": {"x": {"shape": ["batch", 4], "data": "x.npy"}}, "deps": ["*.txt"]}
        source = {"path": f"{web.url}/net.ckpt?sig=hunter2"}
        project.recipe("net", {"source": source, **keys, "artifacts": artifacts})
        project.doit()
        local, local_entries, local_line = project.artifacts(), entries(project), made_in(project)
        forget_all(project)
        settings = cluster.using("a", "b")
        assert set(project.doit(*settings).outcomes.values()) == {"built"}

    assert project.artifacts() == local
    assert entries(project) == local_entries
    assert made_in(project) == local_line
    assert len(web.requests) == 2
    assert not any(b"hunter" in file.read_bytes() for file in cluster.shared.rglob("*") if file.is_file())
    assert project.doit().outcomes == {}

    run = project.doit("net:half", "net.artifacts.half.check.tolerance=0.2", *settings)
    assert run.outcomes == {"net:half": "checked"}
    project.write("../library/layers.py", LAYERS_CODE.replace("1.0", "2.0"))
    assert "layers.py changed" in project.weightsmith("status", "net:onnx").output


def test_arguments_from_a_file_and_the_checkpoint_reach_the_worker(project, cluster):
    write_project(project)
    project.doit(*cluster.using("a", "b"))
    assert answer(project) == [[-2, 9]]


def made_in(project):
    logs = "".join(log.read_text() for log in (project / ".weightsmith/logs").rglob("*.log"))
    return {line for line in logs.splitlines() if line.startswith("made in")}


def test_a_killed_workers_job_is_run_again(project, cluster, tmp_path):
    note = tmp_path / "note"
    project.write("copy_it.py", WAITING_COPY)
    copying(project, note)
    process = project.start("doit", *cluster.using("a", "b"))
    place = Path(wait_until(lambda: note.exists() and note.read_text()))
    cluster.kill(place.relative_to(cluster.folder).parts[0])
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0 and "a worker was lost" in output, output
    assert project.artifacts()["net/copy.bin"] == (project / "net.ckpt").read_bytes()


def test_a_job_that_is_told_to_end_from_outside_is_run_again(project, cluster, tmp_path):
    project.write("copy_it.py", WAITING_COPY.replace("time.sleep", "os.kill(os.getppid(), 15); time.sleep"))
    copying(project, tmp_path / "note")
    assert "a worker was lost" in project.doit(*cluster.using("a", "b")).output
    assert project.artifacts()["net/copy.bin"] == (project / "net.ckpt").read_bytes()


def test_an_interrupted_build_frees_its_worker(project, cluster, tmp_path):
    note = tmp_path / "note"
    project.write("copy_it.py", WAITING_COPY)
    copying(project, note)
    process = project.start("doit", "-n", "2", *cluster.using("a"))
    wait_until(note.exists)
    process.terminate()
    assert process.communicate(timeout=600)[0].endswith("interrupted; what was finished is kept\n")
    wait_until(lambda: not any(cluster.client.run(lambda dask_worker: len(dask_worker.active_keys)).values()))


GATHER = """
import huggingface_hub, json, os, pathlib, sys
config = json.load(open("../shared/config.json"))
parts = [file.read_text() for file in sorted(pathlib.Path("data").rglob("*.txt"))]
parts += [open(f"loose/{number}.csv").read() for number in range(config["rows"])]
parts += [str(os.path.exists(name)) for name in ("flag", "no flag")]
parts += [open(huggingface_hub.hf_hub_download("us/net", "w.bin", local_files_only=True)).read()]
open(sys.argv[2], "w").write(" ".join(parts))
"""


def test_the_files_that_a_job_reads_travel_and_no_others(project, cluster, tmp_path):
    project.write("copy_it.py", GATHER)
    project.write("../shared/config.json", '{"rows": 20}')
    project.write("../hub/models--us--net/refs/main", "0" * 40)
    project.write(f"../hub/models--us--net/snapshots/{'0' * 40}/w.bin", "weights")
    for name in ("flag", "data/notes.md", "unread.txt"):
        project.write(name, "hunter2")
    for number in range(20):
        project.write(f"data/{number % 4}/{number}.txt", f"t{number}")
        project.write(f"loose/{number}.csv", f"c{number}")
    copying(project)
    env = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    project.doit(env=env)
    local, local_entries = project.artifacts(), entries(project)
    forget_all(project)
    assert project.doit(*cluster.using("a"), env=env).outcomes == {"net:copy": "built"}
    assert (project.artifacts(), entries(project)) == (local, local_entries)
    assert not any(b"hunter" in file.read_bytes() for file in cluster.shared.rglob("*") if file.is_file())


def test_a_hidden_file_travels_only_if_deps_names_it(project, cluster):
    project.write("copy_it.py", "import shutil, sys\nshutil.copy('.table', sys.argv[2])")
    project.write(".table", "a table")
    settings = cluster.using("a", "b")
    copying(project)
    assert "`deps`" in project.doit(*settings, ok=False).output
    copying(project, deps=[".table"])
    project.doit(*settings)
    assert project.artifacts()["net/copy.bin"] == b"a table"


def test_a_crash_in_model_code_spares_the_worker(model_project, cluster):
    model_project.write("net.py", "import os\nprint('last words')\nos.abort()")
    settings, before = cluster.using("a", "b"), cluster.workers()
    assert "killed by SIGABRT" in model_project.doit("net:half", *settings, ok=False).output
    assert "last words" in (model_project / ".weightsmith/logs/net/half.log").read_text()
    assert cluster.workers() == before


def test_corrupt_inputs_and_results_are_sent_again(weights_project, cluster):
    settings = cluster.using("a", "b")
    weights_project.doit("net:body", *settings)
    sound = weights_project.artifacts()
    for kind in ("inputs", "blobs"):
        for path in cluster.shared.glob(f"v1/{kind}/*/*"):
            path.write_bytes(path.read_bytes()[::-1])
        assert "corrupt copy" in weights_project.doit("-a", "net:body", *settings).output
        assert weights_project.artifacts() == sound


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import os\nos.environ.get('NET_WIDTH')", "reads $NET_WIDTH, which is not the same there"),
        (
            "try:\n    import fused\nexcept ImportError:\n    pass",
            "it has no fused, and this machine has 1.0",
        ),
    ],
)
def test_a_worker_on_which_the_model_meets_other_things_is_refused(
    model_project, cluster, tmp_path, code, reason
):
    model_project.write("layers.py", f"{code}\n{LAYERS_CODE}")
    env = with_distribution(tmp_path, "fused-1.0") | {"NET_WIDTH": "6"}
    (tmp_path / "site/fused.py").touch()
    assert reason in model_project.doit("net:half", *cluster.using("a"), env=env, ok=False).output
    assert model_project.artifacts() == {}


def with_distribution(folder, name):
    """An environment in which a version of a library seems to be installed."""
    (folder / "site" / f"{name}.dist-info").mkdir(parents=True)
    return {"PYTHONPATH": f"{folder / 'site'}:{Path(weightsmith.__file__).parents[1]}"}


def test_workers_with_another_library_are_refused(weights_project, cluster, tmp_path):
    cluster.using("a")
    settings = cluster.using("a", "odd", env=with_distribution(tmp_path, "numpy-1.0"))
    refusal = (
        f"{cluster.workers()['odd']} is refused: it has numpy 1.0, and this machine has {np.__version__}"
    )
    assert weights_project.doit(*settings).output.count(refusal) == 1
    assert not list((cluster.folder / "odd").rglob("weightsmith-*"))
    assert refusal in weights_project.doit("-a", *cluster.using("odd"), ok=False).output


def test_workers_with_other_code_of_ours_are_refused(weights_project, cluster, tmp_path):
    copy = shutil.copytree(Path(weightsmith.__file__).parent, tmp_path / "other/weightsmith")
    (copy / "patch.py").write_text("PATCHED = True\n")
    settings = cluster.using("patched", env={"PYTHONPATH": str(copy.parent)})
    assert "its Weightsmith has other code" in weights_project.doit(*settings, ok=False).output


def test_a_scheduler_without_workers_is_waited_for_only_so_long(weights_project, cluster):
    settings = cluster.using()
    run = weights_project.doit("--continue", *settings, "project.cluster.wait=0.5", ok=False)
    assert "has had no worker for 0.5 s" in run.output
    wait_until(lambda: not waiting_tasks(cluster))
    process = weights_project.start("doit", *settings, "project.cluster.wait=600")
    wait_until(lambda: waiting_tasks(cluster))
    cluster.using("a")
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output


def waiting_tasks(cluster):
    return cluster.client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))


def test_what_a_cluster_lacks_is_named(weights_project, tmp_path):
    remote = f"project.cache.remote={tmp_path / 'shared'}"
    with closed_port() as port:
        address = f"project.cluster.address=tcp://127.0.0.1:{port}"
        for settings, message in (
            ([], "Set project.cache.remote"),
            ([remote, "project.cache.push=false"], "read-only"),
            ([remote], f"the scheduler tcp://127.0.0.1:{port} can't be reached"),
        ):
            assert message in weights_project.doit(address, *settings, ok=False).output


def test_without_the_setting_dask_is_not_imported(weights_project, tmp_path):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    output = weights_project.doit(f"project.cache.remote={tmp_path / 'shared'}", env=env).output
    imported = {
        line.rpartition("|")[2].strip() for line in output.splitlines() if line.startswith("import time")
    }
    assert "weightsmith.engine.builder" in imported
    assert not {"dask", "distributed", "fsspec", "weightsmith.engine.cluster"} & imported


SAVED_MEANWHILE = """
import json, pathlib, torch

def make(original):
    made = pathlib.Path("made.txt")
    made.exists() or made.write_text("0")
    value = json.load(open("config.json")) + int(made.read_text())
    # A program that is not watched saves the file on the user's machine, as the user would.
    if value == 1:
        import ctypes
        ctypes.CDLL(None).system(f"echo 2 > {original}/config.json".encode())
    module = torch.nn.Module()
    module.register_buffer("value", torch.tensor(value))
    return module
"""


def test_a_retry_gets_a_fresh_model(project, cluster):
    project.write("net.py", SAVED_MEANWHILE)
    project.write("config.json", "1")
    model = {"_target_": "net.make", "original": str(project.root)}
    project.recipe("net", {"source": "model", "model": model, "artifacts": {"a": {"format": "torch"}}})
    project.doit(*cluster.using("a"))
    assert weightsmith.load(project / "artifacts/net/a.pt")["value"] == 2
    assert project.doit().outcomes == {}


def test_a_credential_in_an_artifacts_bytes_stays_out_of_the_shared_cache(project, cluster):
    project.write("copy_it.py", "import sys; open(sys.argv[2], 'w').write(sys.argv[3])")
    copying(project, "${oc.env:API_KEY}")
    run = project.doit(*cluster.using("a"), env={"API_KEY": "hunter_0123456789abcdef"}, ok=False)
    assert "its files hold a credential" in run.output
    assert not any(b"hunter" in path.read_bytes() for path in cluster.shared.rglob("*") if path.is_file())


def test_the_code_of_prepare_goes_along(project, cluster):
    project.write("tools.py", "def double(model):\n    model.weight *= 2\n")
    recipe = {
        "source": "model",
        "model": {"_target_": "torch.nn.Linear", "_args_": [2, 2]},
        "prepare": [{"_target_": "tools.double"}],
        "inputs": {"x": {"shape": [1, 2]}},
        "artifacts": {"traced": {"format": "torchscript"}},
    }
    project.recipe("net", recipe)
    project.doit(*cluster.using("a", "b"))
    from_cluster = (project / "artifacts/net/traced.torchscript").read_bytes()
    forget_all(project)
    project.doit()
    assert (project / "artifacts/net/traced.torchscript").read_bytes() == from_cluster
