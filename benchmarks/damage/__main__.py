"""Damages artifacts, and counts how many harmful ones the checks let through.

python -m benchmarks.damage [--seed 0] [--injuries 9] [--models NAME…] [--log FILE]
"""

import argparse
import json
import os
import sys
import tempfile
import time
import warnings
from dataclasses import asdict
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch

from benchmarks.damage.subjects import LARGE, SMALL
from benchmarks.damage.trials import ARTIFACTS, Bench


def run(make_subject, root, seed, injuries):
    bench = Bench(make_subject, root, seed)
    if make_subject in LARGE:
        yield from bench.injected("weights float16", min(injuries, 3))
        return
    for artifact in ARTIFACTS:
        yield from bench.injected(artifact, injuries)
    yield from bench.through_recipes(min(injuries, 4))


def print_table(trials):
    def row(title, group, field="verdict"):
        verdicts = [getattr(trial, field) for trial in group if trial.is_harmful]
        counts = [len(group), len(verdicts), *map(verdicts.count, ("refused", "warned", "passed"))]
        print(f"| {title} | {' | '.join(map(str, counts))} |")

    recipes = ("drop", "pruning", "calibration", "traced branch")
    print("| Damage | Trials | Harmful | Of those: refused | Warned | Passed |\n|---|--:|--:|--:|--:|--:|")
    for artifact in ARTIFACTS:
        row(artifact, [t for t in trials if t.artifact == artifact and t.damage not in ("none", *recipes)])
    for damage in recipes:
        row(damage, [trial for trial in trials if trial.damage == damage])
    row("all", [trial for trial in trials if trial.damage != "none"])
    row("weights, without the read-back", [trial for trial in trials if trial.by_outputs], "by_outputs")
    sound = [trial.verdict for trial in trials if trial.damage == "none"]
    print(f"\n{len(sound)} undamaged: {sound.count('refused')} refused, {sound.count('warned')} warned")


def main():
    subjects = {subject.__name__: subject for subject in SMALL + LARGE}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--injuries", type=int, default=9, help="for each model and artifact")
    parser.add_argument("--models", nargs="+", choices=subjects, default=list(subjects))
    parser.add_argument("--log", default=os.devnull, help="a file for every trial, as JSON Lines")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    trials = []
    with tempfile.TemporaryDirectory() as folder, open(options.log, "w") as log:
        for name in options.models:
            for trial in run(subjects[name], Path(folder), options.seed, options.injuries):
                trials.append(trial)
                print(json.dumps(asdict(trial)), file=log, flush=True)
            print(f"{name}: {len(trials)} trials after {time.process_time():.0f} CPU-seconds", flush=True)
    print_table(trials)
    faults = [trial for trial in trials if trial.is_missed or trial.is_false_alarm]
    print(*faults, sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
