"""Model code: it is found by watching, shared between artifacts, and unable to take the build down."""

import os
import signal
import time

import psutil
import pytest

from tests.checkpoint_files import LAYERS_CODE, MODEL_KEYS, save_checkpoint

BOTH = ("net:half", "net:full")
LOGGING = """
import os, pathlib
def note(what):
    with open("calls.log", "a") as file:
        file.write(f"{what}\\n")
note("import")
def activation(x):
    return x.relu() * float(os.environ.get("GAIN", "1"))
"""


@pytest.mark.slow
def test_an_indirect_module_reruns_the_checks_and_leaves_the_files_alone(model_project):
    project = model_project
    project.write("unrelated.py", "")
    project.doit()
    files = {name: when for name, when in project.written().items() if name.endswith(".pt")}
    project.write("unrelated.py", "x = 1\n")
    assert project.doit().outcomes == {}

    # The same size and mtime, which Python's own bytecode cache takes for the same file.
    before = (project / "layers.py").stat()
    error = project.manifest("net:half")["checks"]["outputs"]["error"]
    project.write("layers.py", LAYERS_CODE.replace("relu", "tanh"))
    os.utime(project / "layers.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    run = project.doit()
    assert run.outcomes == dict.fromkeys(BOTH, "checked") and "(layers.py changed)" in run.output
    assert project.manifest("net:half")["checks"]["outputs"]["error"] != error
    assert files.items() <= project.written().items()

    project.write("layers/__init__.py", LAYERS_CODE)
    assert "layers/__init__.py appeared" in project.weightsmith("status").output


def test_a_model_that_comes_or_goes_is_the_whole_reason(model_project):
    project = model_project
    with_model = (project / "recipes/net.yaml").read_text()
    project.doit("net:half")
    project.recipe("net", "source: {path: net.ckpt}\nartifacts: {half: {format: torch, dtype: float16}}")
    assert project.doit().output.splitlines()[0].endswith("(model removed)")
    project.recipe("net", with_model)
    assert "net:half  model added (can be restored)" in project.weightsmith("status", "net:half").output


def test_artifacts_share_the_model_and_depend_on_what_it_reads(model_project):
    project = model_project
    project.write("layers.py", LOGGING)
    project.write("config/net.json", "{}")
    project.write("score.py", "def mean(predict):\n    return 1.0\n")
    project.append("recipes/net.yaml", "deps: ['config/*.json']\n")
    metric = "net.artifacts.half.check.metric={_target_:score.mean,max_drop:0.1}"
    project.doit(metric)
    assert (project / "calls.log").read_text() == "import\n"

    def status(**options):
        return project.weightsmith("status", metric, **options).output

    assert status(env={"GAIN": "2"}).count("$GAIN changed") == 2
    assert "0 of 2 stale" in status(env={"OTHER": "2"})
    project.append("score.py", "# changed\n")
    assert "score.py changed" in status() and "1 of 2 stale" in status()
    project.write("config/new.json", "{}")
    assert status().count("config/new.json appeared") == 2


@pytest.mark.slow
def test_code_that_changes_during_the_build_is_not_recorded_as_built(model_project):
    edit = f"import pathlib\npathlib.Path('layers.py').write_text({LAYERS_CODE!r})\nactivation = abs\n"
    model_project.write("layers.py", edit)
    model_project.doit("net:half")
    built = model_project.manifest("net:half")
    model_project.doit("-a", "net:half")
    assert model_project.manifest("net:half") == built


def test_the_constructors_weights_follow_the_seed(model_project):
    model_project.recipe("net", {"source": "model", **MODEL_KEYS, "artifacts": {"a": {"format": "torch"}}})
    model_project.doit()
    first = model_project.manifest("net:a")
    assert "(seed: 0 → 1)" in model_project.doit("net.seed=1").output
    assert model_project.manifest("net:a")["tensors_digest"] != first["tensors_digest"]


@pytest.mark.slow
def test_each_mistake_gets_one_message_and_leaves_nothing(model_project):
    project = model_project
    save_checkpoint(project / "wrapped.ckpt", prefix="model.")
    project.write("broken.py", "import warnings\nwarnings.warn('old')\n\ndef make():\n    return 1 / 0\n")
    cases = {
        "absent": (
            {"source": {"path": "nett.ckpt"}},
            "source.path: nett.ckpt does not exist. Did you mean 'net.ckpt'?",
        ),
        "typo": ({"model": {"_target_": "net.Nett"}}, "'net' has no 'Nett'. Did you mean 'net.Net'?"),
        "prefix": ({"source": {"path": "wrapped.ckpt"}}, "set source.strip_prefix: model."),
        "raises": ({"model": {"_target_": "broken.make"}}, 'File "broken.py", line 5, in make'),
    }
    (project / "recipes/net.yaml").unlink()
    for name, (keys, _) in cases.items():
        project.recipe(
            name,
            {"source": {"path": "net.ckpt"}, **MODEL_KEYS, "artifacts": {"a": {"format": "torch"}}, **keys},
        )
    run = project.doit("--continue", ok=False)
    assert run.outcomes == {f"{name}:a": "failed" for name in cases}
    for _, message in cases.values():
        assert run.output.count(message) == 1
    assert "missing from the checkpoint (4 tensors): body.weight" in run.output
    assert "unexpected by the model (4 tensors): model.body.weight" in run.output
    assert "UserWarning" not in run.output and "log: .weightsmith/logs/raises/a.log" in run.output
    assert "UserWarning: old" in (project / ".weightsmith/logs/raises/a.log").read_text()
    assert list((project / "artifacts").iterdir()) == []


@pytest.mark.slow
def test_a_worker_that_ends_fails_only_its_task(model_project):
    project = model_project
    endings = {
        "exits": ("import sys; sys.exit(0)", "called sys.exit(0)"),
        "vanishes": ("import os; os._exit(0)", "exited with status 0 while loading the model"),
        "crashes": (
            "import os, time\nif not os.fork(): time.sleep(600)\nos.abort()",
            "was killed by SIGABRT",
        ),
        "starves": (
            "import os; os.kill(os.getpid(), 9)",
            "runs out of memory. A job with this model takes up to",
        ),
    }
    for name, (code, _) in endings.items():
        project.write(f"{name}.py", code)
        model = {"model": {"_target_": f"{name}.Net"}}
        project.recipe(
            name,
            {
                "source": {"path": "net.ckpt"},
                **model,
                "inputs": MODEL_KEYS["inputs"],
                "artifacts": {"a": {"format": "torch"}},
            },
        )
    run = project.doit("-n", "2", "--continue", ok=False)
    assert run.outcomes == {f"{name}:a": "failed" for name in endings} | dict.fromkeys(BOTH, "built")
    assert all(message in run.output for _, message in endings.values())


MEETING = """
import os, pathlib, time
import net, psutil

def make(name, other):
    pathlib.Path(name).write_text(str(os.getpid()))
    for _ in range(int(os.environ["PATIENCE"])):
        time.sleep(0 if os.path.exists(other) else 0.1)
    if os.path.exists(other) and psutil.pid_exists(int(open(other).read() or 1)):
        pathlib.Path("met").touch()
    return net.Net()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "meet"), [("2GB", True), ("900MB", False)])
def test_no_more_model_jobs_run_at_once_than_memory_holds(model_project, memory, meet):
    project = model_project
    project.write("meeting.py", MEETING)
    for name, other in ("ab", "ba"):
        model = {"_target_": "meeting.make", "name": f".weightsmith/{name}", "other": f".weightsmith/{other}"}
        artifacts = {"full": {"format": "torch"}}
        project.recipe(name, {"source": {"path": "net.ckpt"}, "model": model, "artifacts": artifacts})
    patience = {"PATIENCE": "300" if meet else "10"}
    run = project.doit("-n", "2", "a", "b", f"project.max_memory={memory}", env=patience)
    assert run.outcomes == {"a:full": "built", "b:full": "built"}
    assert (project / "met").exists() == meet


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_no_orphan_stays(model_project, how):
    # A regular expression that never ends holds the GIL, so no thread in the worker could end it.
    stuck = """
    import pathlib, re, subprocess, sys
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pathlib.Path("started").touch()
    re.match("(a*)*b", "a" * 99)
    """
    model_project.write("layers.py", stuck)
    process = model_project.start("doit")
    while not (model_project / "started").exists():
        assert process.poll() is None
        time.sleep(0.05)
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(how)
    output = process.communicate(timeout=60)[0]
    assert len(family) >= 2 and process.returncode and "Traceback" not in output
    _, alive = psutil.wait_procs(family, timeout=0.5)
    assert all(eventually_dead(member) for member in alive)


def eventually_dead(process):
    for _ in range(600):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    process.kill()
    return False
