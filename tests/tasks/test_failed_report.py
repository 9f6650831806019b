"""`doit report` when artifacts fail."""

import sys

import pytest

from tests.checkpoint_files import save_checkpoint
from tests.tasks.summaries import ARTIFACTS, FIXED, fill, outcomes_of, summary_of
from weightsmith.engine.staleness.failures import blames_the_machine

NOT_RETRIED = "Not tried again"


def page(project):
    return (project / "artifacts/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("-n", "2", "-P", "process")])
def test_the_report_is_written_although_an_artifact_fails_in_that_run(project, options):
    fill(project).doit(FIXED)
    last_good = project.manifest("net:bins")["files"][0]["blake3"]
    run = project.doit(*options, "report", "project.summary=run.json", ok=False)
    assert run.code == 1 and "1 model, 2 artifacts, 1 failed, 1 not built" in run.output
    assert NOT_RETRIED not in run.output and outcomes_of(summary_of(project))["report"] == "done"
    text = page(project)
    assert "max_size" in text and "not built: needs net:small" in text and "from an earlier build" in text
    assert last_good not in text and project.manifest("net:last")["files"][0]["blake3"] in text

    again = project.doit(*options, "report", "project.summary=run.json", ok=False)
    assert again.code == 1 and NOT_RETRIED in again.output and page(project) == text
    assert summary_of(project)["tasks"]["net:small"]["remembered"]
    if not options:
        project.doit("report", FIXED)
        assert "failed" not in page(project)


@pytest.mark.slow
def test_a_failure_stands_until_something_changes(project, tmp_path):
    tries = tmp_path / "tries"
    project.write("helper.py", "MESSAGE = '<b>no good</b>'")
    project.write(
        "tool.py",
        f"""
        import sys, helper
        print(file=open({str(tries)!r}, "a"))
        sys.exit(helper.MESSAGE)
        """,
    )
    tool = {"format": "command", "file": "a", "run": [sys.executable, "tool.py", "{input}", "{output}"]}
    fill(project, {"tool": tool})

    def is_tried(*arguments):
        before = tries.stat().st_size if tries.exists() else 0
        assert project.doit(*arguments, ok=False).code == 1
        return tries.stat().st_size > before

    assert is_tried() and not is_tried("report")
    assert "&lt;b&gt;no good" in page(project) and "Nothing is built yet" not in page(project)
    assert "no good" in (project / ".weightsmith/logs/net/tool.log").read_text()
    (project / "helper.py").touch()
    assert not is_tried("report") and is_tried()
    project.write("helper.py", "MESSAGE = 'No space left on device'")
    assert is_tried("report") and "No space left" in page(project) and is_tried("report")


def test_a_failed_commands_secret_is_in_no_record_report_or_summary(project):
    run = ["ls", "${oc.env:PASSWORD}", "{input}", "{output}"]
    fill(project, {"tool": {"format": "command", "file": "a", "run": run, "deps": []}})
    project.doit("report", "project.summary=run.md", env={"PASSWORD": "open-sesame"}, ok=False)
    records = [path for path in (project / ".weightsmith/records").rglob("*") if path.is_file()]
    assert not any(b"open-sesame" in path.read_bytes() for path in records)
    for text in (page(project), (project / "run.md").read_text()):
        assert "$PASSWORD" in text and "open-sesame" not in text


@pytest.mark.parametrize("change", ["checkpoint", "option", "forget", "named"])
def test_what_has_the_report_try_again(project, change):
    fill(project, {"small": ARTIFACTS["small"]}).doit(ok=False)
    arguments = {"option": ["net.artifacts.small.dtype=fp16"], "named": ["net"]}.get(change, [])
    if change == "checkpoint":
        save_checkpoint(project / "net.ckpt", head=1)
    elif change == "forget":
        project.doit("forget")
    assert NOT_RETRIED not in project.doit("report", *arguments, ok=False).output
    assert "net:small" in page(project)


def test_beside_other_tasks_a_failure_still_stops_the_run(project):
    fill(project).append("dodo.py", "def task_deploy():\n    return {'actions': ['touch deployed']}\n")
    project.doit("report", "deploy", ok=False)
    assert not (project / "deployed").exists()
    assert "<b>net:last</b> not built: the run stopped before it" in page(project)


@pytest.mark.slow
def test_the_failure_of_a_recipe_that_is_built_only_when_asked_for_is_shown_while_it_stands(project):
    fill(project, default=False).doit("--continue", "net", ok=False)
    assert "2 artifacts, 1 failed, 1 not built" in project.doit("report").output
    assert "failed" not in project.doit("report", FIXED).output


def test_an_ignored_artifact_does_not_keep_an_old_report_in_place(project):
    fill(project).doit("report", FIXED)
    digest = project.manifest("net:last")["files"][0]["blake3"]
    assert digest in page(project)
    project.doit("ignore", "net:last")
    project.doit("report", FIXED, "net.artifacts.last.dtype=bfloat16")
    assert digest not in page(project)


@pytest.mark.parametrize(
    ("message", "is_machines"),
    [
        ("OSError: [Errno 28] No space left on device", True),
        ("requests.exceptions.ConnectionError: HTTPSConnectionPool", True),
        ("torch.OutOfMemoryError: CUDA out of memory", True),
        ("./tool.sh: 2: converter: not found", True),
        ("python was killed by SIGKILL", True),
        ("check failed: the output 'memory' of skip_connection differs by 0.3", False),
    ],
)
def test_trouble_with_the_machine_is_told_from_a_fault_of_the_job(message, is_machines):
    assert blames_the_machine(message) == is_machines
