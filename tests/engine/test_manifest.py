from pathlib import Path

from weightsmith.engine.publish.manifest import without_absolute_paths


def test_paths_are_recorded_the_same_wherever_the_project_is_and_whatever_exists():
    given = [
        "runs/app/a",
        "/app/a",
        "-I/app/a",
        "--x=/app/a",
        "/app",
        "/usr/bin/tool",
        "/nowhere/b",
        "C:\\x\\c",
    ]
    recorded = ["runs/app/a", "a", "-Ia", "--x=a", ".", ".../tool", ".../b", ".../c"]
    names = {"output_names": ["/conv/Conv_output_0"]}
    assert without_absolute_paths({"run": given} | names, Path("/app")) == {"run": recorded} | names
