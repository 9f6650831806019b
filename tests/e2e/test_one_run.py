"""One doit leaves everything current, also where nothing declares that a task makes what another reads."""

import pytest
import safetensors

from tests.checkpoint_files import save_checkpoint
from tests.e2e.test_command_reads import commands

SAFETENSORS = {"st": {"format": "safetensors"}}
MAKER = """
def task_labels():
    copy = "echo >> made; cp source.json labels.json"
    return {{"targets": ["labels.json"], "actions": [copy], {keys}}}
"""
BY_FILE = '"file_dep": ["source.json"]'


def copying(project, *paths):
    code = f"import sys; open(sys.argv[1], 'wb').write(b''.join(open(p, 'rb').read() for p in {paths}))"
    commands(project, out=["python", "-c", code, "{output}"])


def other_recipe(project, name="z", **keys):
    save_checkpoint(project / "z.ckpt")
    project.recipe(name, {"source": {"path": "z.ckpt"}, "artifacts": SAFETENSORS, **keys})


@pytest.mark.parametrize("words", [[], ["net"], ["-n", "2"], ["-n", "2", "-P", "process"], ["-a"]], ids=str)
def test_another_recipes_artifact_is_built_first(project, words):
    copying(project, "artifacts/z/st.safetensors")
    other_recipe(project)
    for body in (0, 1):
        save_checkpoint(project / "z.ckpt", body=body)
        run = project.doit(*words)
        files = project.artifacts()
        assert files["net/out"] == files["z/st.safetensors"]
        assert "process" in words or (run.output.count("z:st") == 1 and "2 built in" in run.output)
    assert project.doit().output.startswith("2 up to date in")


def test_more_artifacts_than_attempts_are_found_one_by_one(project):
    copying(project, *(f"artifacts/z{n}/st.safetensors" for n in range(4)))
    for n in range(4):
        other_recipe(project, f"z{n}", default=False)
    assert len(project.doit().outcomes) == 5


def test_if_that_artifact_fails_so_does_its_reader_until_it_no_longer_reads_it(project):
    copying(project, "artifacts/z/st.safetensors")
    other_recipe(project)
    project.doit()
    project.write("z.ckpt", "damaged")
    assert "it reads what z:st makes, and that has failed" in project.doit("net", ok=False).output
    copying(project, "dodo.py")
    assert project.doit("net").outcomes["net:out"] == "built"


@pytest.mark.parametrize("words", [[], ["net"], ["-n", "2"]], ids=str)
@pytest.mark.parametrize("keys", [BY_FILE, ""], ids=["by file", "always"])
@pytest.mark.parametrize("reader", ["job", "recipe", "settings"])
def test_a_file_that_a_task_of_the_users_writes_is_made_first_and_once(project, reader, keys, words):
    project.append("dodo.py", MAKER.format(keys=keys))
    copying(project, "labels.json")
    if reader != "job":
        project.write(
            "conf/config.yaml", "project: {vars: {a: '${file:labels.json,a}'}}" * (reader == "settings")
        )
        value = "${project.vars.a}" if reader == "settings" else "${file:labels.json,a}"
        artifacts = {"st": {"format": "safetensors", "metadata": {"a": value}}}
        project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts})
    for count, label in enumerate(("cat", "tiger"), 1):
        project.write("source.json", f'{{"a": "{label}"}}')
        assert project.doit(*words).output.count(" labels\n") == 1
        assert any(
            label.encode() in data for name, data in project.artifacts().items() if "manifest" not in name
        )
        assert len((project / "made").read_text()) == count
    assert project.doit(*words).outcomes == {}


def test_a_recipe_reads_what_a_task_makes_from_another_recipes_artifact(project):
    other_recipe(project)
    task = """
    def task_note():
        write = '''echo '{"digest": "%(digest)s", "tag": "%(tag)s"}' > note.json'''
        tag = {"name": "tag", "long": "tag", "default": "none"}
        digest = {"digest": ("z:st", "digest")}
        return {"getargs": digest, "params": [tag], "targets": ["note.json"], "actions": [write]}
    """
    project.append("dodo.py", task)
    other_recipe(project, "net", artifacts={"st": {"format": "safetensors", "metadata": "${file:note.json}"}})
    seen = []
    for body in (0, 1):
        save_checkpoint(project / "z.ckpt", body=body)
        project.doit("note", "--tag", "v1", "net")
        with safetensors.safe_open(project / "artifacts/net/st.safetensors", "np") as file:
            seen.append(file.metadata())
    assert seen[0]["digest"] != seen[1]["digest"] and seen[1]["tag"] == "v1"


def test_a_family_gains_the_member_that_a_task_makes(project):
    save_checkpoint(project / "trained.ckpt")
    task = """
    def task_train():
        return {"targets": ["runs/a.pt"], "actions": ["mkdir runs; cp trained.ckpt runs/a.pt"]}
    """
    project.append("dodo.py", task)
    family = {"foreach": {"run": {"glob": "runs/*.pt"}}, "source": {"path": "${each.run}"}}
    project.recipe("net", family | {"artifacts": SAFETENSORS})
    assert project.doit().outcomes == {"net-a:st": "built"}


def test_tasks_that_come_after_or_were_not_asked_for_are_not_run_early(project):
    project.write("notes/a", "")
    commands(
        project,
        out=[
            "python",
            "-c",
            "import os; open('{output}', 'w').write(str(len(os.listdir('notes') + os.listdir())))",
        ],
    )
    other_recipe(project, artifacts={"st": {"format": "safetensors", "metadata": "${file:labels.json}"}})
    tasks = """
    def task_upload():
        deps = ["artifacts/net/out", "artifacts/z/st.safetensors"]
        return {"file_dep": deps, "targets": ["notes/sent"], "actions": ["touch notes/sent"]}
    """
    project.append("dodo.py", tasks)
    other_recipe(project, "plain")
    project.append("dodo.py", MAKER.format(keys=""))
    for name in ("labels.json", "source.json"):
        project.write(name, '{"a": "b"}')
    project.doit("plain")
    assert not (project / "made").exists()
    project.doit("net")
    assert not (project / "notes/sent").exists()


def test_a_recipe_that_needs_its_own_artifact_is_refused(project):
    other_recipe(project, artifacts={"st": {"format": "safetensors", "metadata": "${file:labels.json}"}})
    project.append("dodo.py", MAKER.format(keys='"task_dep": ["z"]'))
    assert "labels makes that from the recipe's own artifacts" in project.doit(ok=False).output


@pytest.mark.parametrize("reader", ["code", "folder", "deps", "source"])
def test_an_artifact_behind_a_link_is_built_first(project, reader):
    copying(project, "latest/st.safetensors" if reader == "folder" else "best.safetensors")
    if reader in ("deps", "source"):
        run = ["cp", "{input}" if reader == "source" else "best.safetensors", "{output}"]
        out = {
            "format": "command",
            "file": "out",
            "run": run,
            "deps": ["best.safetensors"] * (reader == "deps"),
        }
        source = "best.safetensors" if reader == "source" else "net.ckpt"
        project.recipe("net", {"source": {"path": source}, "artifacts": {"out": out}})
    (project / "best.safetensors").symlink_to("artifacts/z/st.safetensors")
    (project / "latest").symlink_to("artifacts/z")
    other_recipe(project)
    for body in (0, 1):
        save_checkpoint(project / "z.ckpt", body=body)
        project.doit("net")
        assert project.artifacts()["net/out"] == project.artifacts()["z/st.safetensors"]
    assert project.doit().outcomes == {}


@pytest.mark.parametrize(
    "run",
    [
        ["cp", "artifacts/z/st.safetensors", "{output}"],
        ["tar", "-cf", "{output}", "artifacts/z"],
        [
            "python",
            "-c",
            "import subprocess as s; s.check_call(['cp', 'artifacts/z/st.safetensors', '{output}'])",
        ],
    ],
    ids=lambda run: run[0],
)
def test_an_artifact_that_a_plain_program_misses_is_built_first(project, run):
    commands(project, out=run)
    other_recipe(project)
    assert project.doit("net").outcomes == {"z:st": "built", "net:out": "built"}
    assert project.doit().outcomes == {}


def test_a_glob_over_all_recipes_settles(project):
    code = "import glob; open('{output}', 'w').write(str(glob.glob('artifacts/*/st.safetensors')))"
    commands(project, out=["python", "-c", code])
    other_recipe(project)
    project.doit()
    assert b"z/st" in project.artifacts()["net/out"]
    assert [project.doit().outcomes for _ in range(2)] == [{}, {}]
