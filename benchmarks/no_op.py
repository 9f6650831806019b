"""A build with nothing to do, beside bare doit, DVC and Snakemake.

    python -m benchmarks.no_op [--rivals BIN_FOLDER] [--recipes 200]

BIN_FOLDER holds `dvc` and `snakemake`, best from a virtual environment of their own.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.measure import Contender, new_project, print_race, program, race

ARTIFACTS = ("stripped", "half", "bf16", "safetensors", "sparse")
RECIPE = "defaults:\n  - artifacts: [{}]\n  - _self_\nsource: {{path: checkpoints/{}.safetensors}}\n"
BARE_DODO = """
def task_trivial():
    for n in range({count}):
        yield {{"name": str(n), "actions": [f"touch out/{{n}}"], "targets": [f"out/{{n}}"],
               "file_dep": [f"checkpoints/m{{n // 5}}.safetensors"]}}
"""
SNAKEFILE = """
rule all:
    input: expand("out/m{{n}}.{{kind}}", n=range({count}), kind={kinds})
rule make:
    input: "checkpoints/{{name}}.safetensors"
    output: "out/{{name,m[0-9]+}}.{{kind}}"
    shell: "cp {{input}} {{output}}"
"""
# Neither rival may report home, or look for updates.
os.environ["DVC_NO_ANALYTICS"] = "1"


def write_checkpoints(root: Path, count: int, first_size: int = 16) -> Path:
    if root.exists():
        return root
    (root / "checkpoints").mkdir(parents=True)
    (root / "out").mkdir()
    for number in range(count):
        values = np.full(first_size if number == 0 else 16, number + 1, np.float32)
        save_file({"weight": values}, root / f"checkpoints/m{number}.safetensors")
    return root


def built(command: list[str], root: Path, *preparations: list[str]) -> Contender:
    for step in (*preparations, command):
        subprocess.run(step, cwd=root, check=True, capture_output=True)
    return Contender([command], root)


def weightsmith(root: Path, count: int, first_size: int = 16) -> Contender:
    new_project(write_checkpoints(root, count, first_size))
    for number in range(count):
        (root / f"recipes/m{number}.yaml").write_text(RECIPE.format(", ".join(ARTIFACTS), f"m{number}"))
    return built([program("doit")], root)


def bare_doit(root: Path, count: int) -> Contender:
    (write_checkpoints(root, count) / "dodo.py").write_text(BARE_DODO.format(count=count * len(ARTIFACTS)))
    return built([program("doit")], root)


def copy_outputs(root: Path, count: int) -> None:
    """The rivals' outputs are made here and then adopted: running 1,000 of their jobs takes very long."""
    for number in range(count):
        for kind in ARTIFACTS:
            if not (output := root / f"out/m{number}.{kind}").exists():
                shutil.copy(root / f"checkpoints/m{number}.safetensors", output)


def dvc(root: Path, count: int, executable: str) -> dict[str, Contender]:
    copy_outputs(write_checkpoints(root, count), count)
    stages = {}
    for source, kind in ((f"m{number}", kind) for number in range(count) for kind in ARTIFACTS):
        path, output = f"checkpoints/{source}.safetensors", f"out/{source}.{kind}"
        stages[f"{source}-{kind}"] = {"cmd": f"cp {path} {output}", "deps": [path], "outs": [output]}
    (root / "dvc.yaml").write_text(json.dumps({"stages": stages}))
    settings = [[executable, "config", key, "false"] for key in ("core.analytics", "core.check_update")]
    steps = [[executable, "init", "--no-scm"], *settings, [executable, "commit", "-f"]]
    repro = built([executable, "repro"], root, *([] if (root / "dvc.lock").exists() else steps))
    return {"dvc repro": repro, "dvc status": Contender([[executable, "status"]], root)}


def snakemake(root: Path, count: int, executable: str) -> Contender:
    copy_outputs(write_checkpoints(root, count), count)
    (root / "Snakefile").write_text(SNAKEFILE.format(count=count, kinds=list(ARTIFACTS)))
    return built([executable, "--cores", "1"], root)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rivals", type=Path)
    parser.add_argument("--recipes", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", help="a folder for the projects, which take minutes to make, to use again")
    arguments = parser.parse_args()
    count = arguments.recipes
    with (
        contextlib.nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as scratch
    ):
        top = Path(scratch)
        ours = f"weightsmith, {count} recipes of 5"
        contenders = {ours: weightsmith(top / "ours", count)}
        contenders[f"bare doit, {5 * count} tasks"] = bare_doit(top / "bare", count)
        if arguments.rivals:
            contenders["snakemake"] = snakemake(top / "snakemake", count, str(arguments.rivals / "snakemake"))
            contenders |= dvc(top / "dvc", count, str(arguments.rivals / "dvc"))
        contenders |= {
            "one checkpoint of 400 MB among them": weightsmith(top / "large", count, 100_000_000),
            f"{5 * count} recipes": weightsmith(top / "five", 5 * count),
            f"{10 * count} recipes": weightsmith(top / "ten", 10 * count),
            f"one recipe of the {count}": Contender([[program("doit"), "m7"]], top / "ours"),
        }
        print_race("Nothing to do; speed against Weightsmith", race(contenders, arguments.rounds), ours)


if __name__ == "__main__":
    main()
