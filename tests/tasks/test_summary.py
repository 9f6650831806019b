"""`project.summary`, through real runs of doit."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.tasks.summaries import ARTIFACTS, FIXED, fill, outcomes_of, summary_of
from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.tasks.summary.content import ShownFinding, Summary, TaskSummary
from weightsmith.tasks.summary.destination import Destination
from weightsmith.tasks.summary.markdown import render

JSON = "project.summary=run.json"
HALF = {"half": ARTIFACTS["half"]}
TOKEN = "hf_abcdefghijklmnopqrstuvwxyz"
MARKUP = "a|b \\| `c` ``` <img src=x> **d** [e](f) @g #1 :smile: $h$"
USER_TASKS = """
def task_hello():
    return {"actions": ["echo hello"]}

def task_upload():
    import os
    return {"actions": [f"false --token {os.environ.get('HF_TOKEN')}"]}
"""


def html(markdown):
    return MarkdownIt("commonmark").enable("table").render(markdown)


@pytest.mark.parametrize(
    "options", [(), ("-n", "2", "-r", "json"), ("-n", "2", "-P", "process", "-r", "zero")]
)
def test_every_task_has_its_outcome_with_any_runner_and_reporter(project, options):
    fill(project).append("dodo.py", USER_TASKS)
    run = project.doit("--continue", *options, JSON, ok=False, env={"HF_TOKEN": TOKEN})
    if "json" in options:
        json.loads(run.output)
    summary = summary_of(project)
    assert (summary["schema_version"], summary["status"]) == (1, "failed")
    assert outcomes_of(summary) == {
        "net:half": "built",
        "net:small": "failed",
        "net:bins": "skipped",
        "net:last": "built",
        "hello": "done",
        "upload": "failed",
    }
    assert summary["counts"] == {"built": 2, "failed": 2, "skipped": 1, "done": 1}
    tasks = summary["tasks"]
    half = tasks["net:half"]
    assert (half["reason"], half["kind"]) == ("first build", "artifact")
    assert half["size"] == (project / half["path"]).stat().st_size and half["seconds"] > 0
    assert half["checks"] == project.manifest("net:half")["checks"]
    assert "max_size" in tasks["net:small"]["reason"] and tasks["net:bins"]["reason"] == "needs net:small"
    assert tasks["upload"]["reason"] == "doit's output has the reason" and tasks["upload"]["kind"] == "user"


def test_each_run_replaces_the_last_ones_results(project):
    fill(project).write("conf/config.yaml", "project: {summary: run.json}")
    project.doit(ok=False)
    assert outcomes_of(summary_of(project)) == {
        "net:half": "built",
        "net:small": "failed",
        "net:bins": "skipped",
        "net:last": "not run",
    }
    project.doit(FIXED)
    built = summary_of(project)
    (project / "artifacts/net/half.pt").unlink()
    project.doit("net:half")
    assert outcomes_of(summary_of(project)) == {"net:half": "restored"}

    project.doit(FIXED)
    summary = summary_of(project)
    assert summary["status"] == "passed" and summary["counts"] == {"up to date": 4}
    for key in ("size", "checks", "verdict", "path"):
        assert summary["tasks"]["net:last"][key] == built["tasks"]["net:last"][key]

    before = (project / "run.json").read_bytes()
    project.doit("list")
    project.weightsmith("status")
    project.doit("clean")
    assert (project / "run.json").read_bytes() == before


@pytest.mark.parametrize(
    ("file", "text", "arguments", "error"),
    [
        ("recipes/net.yaml", "sorce: 1\n", (), "sorce"),
        ("conf/config.yaml", "relese: {}\n", (), "relese"),
        ("conf/config.yaml", "relese: {}\n", (JSON,), "relese"),
        ("dodo.py", "", ("nett.dtype=fp16",), "nett"),
        (
            "dodo.py",
            "def task_a():\n    return {'actions': [], 'task_dep': ['b']}\n",
            (),
            "'b' does not exist",
        ),
        ("dodo.py", "1 / 0\n", (), "doit stopped before"),
    ],
)
def test_a_run_that_never_gets_to_its_tasks_says_so(project, file, text, arguments, error):
    fill(project, HALF).write("conf/config.yaml", "project: {summary: run.json}\n")
    project.doit()
    project.append(file, text)
    assert project.doit(*arguments, ok=None).code != 0
    summary = summary_of(project)
    assert (summary["status"], summary["tasks"]) == ("error", {}) and error in summary["error"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, "interrupted"), (signal.SIGKILL, "running")])
def test_a_run_that_is_cut_short_does_not_look_finished(project, number, status):
    fill(project, HALF).doit(JSON)
    project.append(
        "dodo.py",
        """
        def task_wait():
            def wait():
                open("waiting", "w").close()
                __import__("time").sleep(60)
            return {"actions": [wait], "task_dep": ["net"]}

        def task_after():
            return {"actions": ["true"], "task_dep": ["wait"]}
        """,
    )
    with project.start("doit", JSON) as process:
        while not (project / "waiting").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(number)
    summary = summary_of(project)
    assert summary["status"] == status
    if status == "interrupted":
        assert outcomes_of(summary) == {"net:half": "up to date", "wait": "interrupted", "after": "not run"}


def test_a_task_that_is_run_early_in_another_process_counts_as_built(project):
    read = "import sys; open(sys.argv[1], 'wb').write(open('artifacts/net/' + 'half.pt', 'rb').read())"
    copy = {"format": "command", "file": "copy", "run": [sys.executable, "-c", read, "{output}"]}
    fill(project, HALF).recipe("a", {"source": {"path": "net.ckpt"}, "artifacts": {"copy": copy}})
    project.doit("-n", "2", "-P", "process", "a", JSON)
    assert outcomes_of(summary_of(project)) == {"net:half": "built", "a:copy": "built"}


def test_it_rebuilds_nothing_and_stays_out_of_a_release(project):
    fill(project, HALF).doit("release", "release.version=1")
    run = project.doit("release", "report", "release.version=1", "project.summary=artifacts/run.json")
    assert not run.outcomes and "already there with the same content" in run.output
    tasks = summary_of(project, "artifacts/run.json")["tasks"]
    assert [(task["kind"], task["outcome"], task["path"]) for task in tasks.values()] == [
        ("artifact", "up to date", "artifacts/net/half.pt"),
        ("release", "done", "releases/1"),
        ("report", "done", "artifacts/report.html"),
    ]


def test_markdown_is_appended_to_a_file_or_a_stream(project):
    fill(project)
    page = project.write("my notes/step summary.md", "Earlier text, without a line break")
    project.doit("--continue", "project.summary=my notes/step summary.md", ok=False)
    first = page.read_text()
    shown = html(first)
    assert shown.startswith("<p>Earlier text, without a line break</p>\n<h2>Weightsmith: failed</h2>")
    assert "1 failed, 1 skipped, 2 built" in shown and shown.count("<tr>") == 5 and "max_size" in shown

    with open(project / "output", "w") as output:
        doit = [Path(sys.executable).with_name("doit"), FIXED, "project.summary=/dev/stdout"]
        subprocess.run(doit, cwd=project.root, stdout=output, check=True)
        os.write(output.fileno(), b"the end")
    text = (project / "output").read_text()
    assert text.startswith("built") and "## Weightsmith: passed" in text and text.endswith("|\n\nthe end")

    project.doit(FIXED, "project.summary=my notes/step summary.md")
    assert page.read_text().startswith(first) and page.read_text().count("## Weightsmith") == 2


def test_a_path_that_cannot_be_written_is_refused_before_the_work(project):
    fill(project, HALF)
    run = project.doit("project.summary=net.ckpt/run.json", ok=False)
    assert "project.summary: net.ckpt/run.json" in run.output and not (project / "artifacts").exists()
    assert "can't be written to" in project.doit("project.summary=dodo.py/run.md", ok=False).output


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("net.ckpt", "another use"),
        ("dodo.py", "another use"),
        ("Makefile", "another use"),
        ("link.md", "another use"),
        ("config.json", "not a summary"),
        ("recipes/new.md", "is in recipes"),
        (".weightsmith/run.json", "is in .weightsmith"),
        ("artifacts/net/run.json", "among the artifacts"),
        ("artifacts/report.html", "among the artifacts"),
        ("releases/1/run.json", "in a release"),
        ("data/new/run.md", r"inputs of net:half \(data\)"),
        ("notes/run.json", r"inputs of net:half \(notes/\*.json\)"),
        ("CARD.md", "the model card"),
        ("theirs.md", "a task in dodo.py"),
        ("recipes", "is a folder"),
        ("s3://bucket/run.json", "is a URL"),
    ],
)
def test_a_file_with_another_use_is_refused(project, path, problem):
    command = {"format": "command", "file": "a", "run": ["cp", "{input}", "{output}"]}
    project.write("net.ckpt", "weights")
    artifacts = {"half": command | {"deps": ["data", "notes/*.json"]}}
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts})
    for name in ("Makefile", "config.json", "CARD.md"):
        project.write(name, "{}")
    (project / "link.md").symlink_to("net.ckpt")
    opened = Project(project.root, ["release.version=1", "release.card=CARD.md"])

    def check(path):
        destination = Destination(project.root, path)
        destination.check(opened)
        destination.refuse_inputs(opened, [str(project / "theirs.md")])

    with pytest.raises(WeightsmithError, match=problem):
        check(path)
    check("notes/run.md")


def test_names_and_messages_stay_text():
    task = TaskSummary(MARKUP, "user", "failed", f"{MARKUP}\n```\n# two\r\x1b[0m", 1.0, verdict=MARKUP)
    task.findings = [ShownFinding("warning", "code", MARKUP)]
    markdown = render(Summary(status="failed", started="", error=MARKUP, tasks=[task]), 10**6)
    tokens = MarkdownIt("commonmark").enable("table").parse(markdown)
    inline = [child for token in tokens for child in token.children or ()]
    assert [child.content for child in inline if child.type == "code_inline"] == [MARKUP] * 4
    assert not any("img" in child.content for child in inline if child.type != "code_inline")
    error, message = (token.content for token in tokens if token.type == "fence")
    assert error == f"{MARKUP}\n" and message.count(MARKUP) == 2 and "# two\\r\\x1b" in message


def test_thousands_of_artifacts_stay_within_githubs_limit_and_failures_come_first(tmp_path):
    tasks = [TaskSummary(f"model-{n}:half", "artifact", "built", "→" * 200, 1.0) for n in range(5000)]
    tasks += [TaskSummary(f"model-{n}:int8", "artifact", "failed", "é " * 3000, 1.0) for n in range(100)]
    destination = Destination(tmp_path, "step.md")
    for _ in range(5):
        destination.write(Summary(status="failed", started="", counts={"failed": 100}, tasks=tasks))
    assert (tmp_path / "step.md").stat().st_size < 2**20
    first = (tmp_path / "step.md").read_text().split("## Weightsmith")[1]
    assert first.count("**failed**") == 100 and "Left out for length" in first
