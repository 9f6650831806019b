"""Open-ended, like make: commands, other packages' formats, and the user's own tasks."""

import sys

import pytest

from tests.checkpoint_files import save_checkpoint

REVERSE = """
import pathlib, sys
pathlib.Path(sys.argv[2]).write_bytes(pathlib.Path(sys.argv[1]).read_bytes()[::-1])
"""


def command_recipe(project, script, **keys):
    project.write("tool.py", script)
    command = {
        "format": "command",
        "file": "out $x;.bin",
        "run": [sys.executable, "tool.py", "{input}", "{output}"],
    }
    artifacts = {"half": {"format": "torch", "dtype": "float16"}, "tool": command | keys}
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts})


def test_a_command_is_tracked_and_cached_like_any_format(weights_project):
    project = weights_project
    project.write("notes/a.txt", "a")
    command_recipe(project, REVERSE, deps=["notes/*"], **{"from": "half"})
    project.doit()
    files = project.artifacts()
    assert files["net/out $x;.bin"] == files["net/half.pt"][::-1]
    assert sys.executable.encode() not in files["net/tool.manifest.json"]
    project.append("tool.py", "# changed\n")
    assert "(tool.py changed; same bytes)" in project.doit().output
    project.write("notes/a.txt", "b")
    assert "notes/a.txt changed" in project.doit().output
    (project / "artifacts/net/out $x;.bin").unlink()
    assert project.doit().outcomes == {"net:tool": "restored"}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (
            "import sys; open(sys.argv[2], 'w').write('part'); sys.exit('out of cheese')",
            "status 1\n            out of cheese",
        ),
        ("", "nothing was written"),
        ("import sys; open(sys.argv[2], 'w')", "left out $x;.bin empty"),
        ("import os, sys; os.symlink(sys.argv[1], sys.argv[2])", "is a link"),
        ("import os, sys; os.link('dodo.py', sys.argv[2])", "is a hard link"),
        (
            REVERSE + "pathlib.Path(sys.argv[2]).with_name('half.pt').write_text('x')",
            "would both write half.pt",
        ),
        (REVERSE + "open('tool.py', 'a').write('#')", "tool.py kept changing"),
    ],
    ids=range(7),
)
def test_a_command_that_goes_wrong_publishes_nothing(weights_project, script, message):
    command_recipe(weights_project, script)
    assert message in weights_project.doit("net:tool", ok=False).output
    assert weights_project.artifacts() == {}


def test_a_source_that_changes_during_the_build_is_built_again(weights_project):
    project = weights_project
    new = save_checkpoint(project / "new.ckpt", body=1).read_bytes()
    command_recipe(
        project, REVERSE + "import os\nif os.path.exists('new.ckpt'): os.replace('new.ckpt', 'net.ckpt')"
    )
    project.doit("net:tool")
    assert project.artifacts()["net/out $x;.bin"] == new[::-1]


TABLE_FORMAT = """
import json
from weightsmith.plugin import ArtifactOptions, Format

class Table(Format[ArtifactOptions]):
    options_type = ArtifactOptions
    suffix = ".json"

    def input_files(self):
        return ["table.json"]

    def fingerprint(self, materials):
        table = materials.root / "table.json"
        text = table.read_text()
        if text == "[1, ":
            table.write_text("[1, 2]")  # The editor finishes saving.
        return {"rows": len(json.loads(text))}

    def write(self, materials, path):
        path.write_bytes((materials.root / "table.json").read_bytes())
        return {}

    def check(self, materials, path, details):
        return []
"""


def test_a_half_saved_file_that_fails_before_the_job_starts_is_read_again(weights_project):
    project = weights_project
    project.write("plugins/table_format.py", TABLE_FORMAT)
    project.install("plugins", "table-format", {"table": "table_format:Table"})
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": {"rows": {"format": "table"}}})
    project.write("table.json", "[1, ")
    project.doit(env={"PYTHONPATH": str(project / "plugins")})
    assert project.artifacts()["net/rows.json"] == b"[1, 2]"


def test_the_users_tasks_make_sources_and_use_artifacts(project):
    save_checkpoint(project / "trained.ckpt")
    half = {"half": {"format": "torch", "dtype": "float16"}, "bins": {"format": "bins"}}
    project.recipe(
        "net",
        {
            "source": {"path": "runs/net.ckpt"},
            "artifacts": half | {"spare": {"format": "torch"}},
            "default": False,
        },
    )
    project.recipe(
        "after", {"source": {"path": "artifacts/net/half.pt"}, "artifacts": {"a": {"format": "safetensors"}}}
    )
    tasks = """
    from doit import get_var

    def task_upload():
        deps = ["./artifacts/net/half.pt", "artifacts/net/bins"]
        return {"file_dep": deps, "actions": [f"echo {get_var('where', 'home')} >> uploads"]}

    def task_train():
        copy = "mkdir -p runs && cp trained.ckpt runs/net.ckpt"
        return {"file_dep": ["trained.ckpt"], "targets": ["./runs/net.ckpt"], "actions": [copy]}
    """
    project.append("dodo.py", tasks)
    assert project.doit("where=hub").outcomes == dict.fromkeys(["net:half", "net:bins", "after:a"], "built")
    (project / "trained.ckpt").touch()
    assert "-- train" in project.doit().output
    save_checkpoint(project / "trained.ckpt", body=1)
    assert project.doit("after").outcomes == dict.fromkeys(["net:half", "after:a"], "built")
    project.doit("-k", "upload", cwd=project / "runs")
    assert (project / "uploads").read_text() == "hub\nhome\n"
    assert project.doit("artifacts/net/spare.pt").outcomes == {"net:spare": "built"}

    project.recipe("train", "")
    assert "Use 'train_model'" in project.doit(ok=False).output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nett"], "no recipe or task 'nett'. Did you mean 'net'?"),
        (["net:hlaf"], "net has no artifact 'hlaf'. Did you mean 'half'?"),
        (["~net.seed"], "write '~net.seed=null'"),
        (["nn*"], "no recipe or task 'nn*'"),
        (["net", "-n", "2"], "Options go before"),
        (["profil=ci"], "Did you mean 'profile'?"),
    ],
)
def test_mistakes_on_the_command_line(weights_project, words, message):
    assert message in weights_project.doit(*words, ok=False).output


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        (["-n", "2", "-P", "process"], "3 built"),
        (["--reporter", "console"], ".  net:half"),
        (["--backend=dbm", "--db-file=db"], "3 built"),
    ],
)
def test_doits_own_options_still_work(weights_project, options, shown):
    assert shown in weights_project.doit(*options).output
    assert weights_project.weightsmith("status", "--exit-code").output.endswith("0 of 3 stale\n")


def test_processes_give_way_to_threads_where_python_does_not_fork(weights_project):
    weights_project.append("dodo.py", "import multiprocessing\nmultiprocessing.set_start_method('spawn')\n")
    output = weights_project.doit("-n", "2", "-P", "process").output
    assert "3 built" in output and output.count("running on threads") == 1
