"""Damages artifacts, and counts the harmful ones that are published and the undamaged ones that are refused.

Exits with 1 if a harmful one is published beyond its own gate, an undamaged one is refused, or a check
crashes. Each of those is listed with the option that runs it alone.
"""

import argparse
import json
import logging
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict

# Before any library reads them. The workers inherit them.
os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = os.environ["OMP_NUM_THREADS"] = "1"

from benchmarks.damage.report import describe, print_report
from benchmarks.damage.subjects import SUBJECTS
from benchmarks.damage.worker import run_subject, run_trial


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.damage", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS), metavar="MODEL")
    parser.add_argument("--injuries", type=int, default=9, help="of the common kinds, for each artifact")
    parser.add_argument("--workers", type=int, default=2, help="processes, each with one thread")
    parser.add_argument("--log", default=os.devnull, help="a file for every trial, as JSON Lines")
    parser.add_argument("--trial", metavar="SEED/MODEL/SETUP/INJURY", help="run only this one")
    return parser.parse_args()


def run_all(options):
    trials, start = [], time.monotonic()
    # The exporters and loaders log pages of warnings about damaged models. --trial shows them.
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(options.workers, spawn, logging.disable, (logging.WARNING,))
    with pool, open(options.log, "w") as log:
        runs = {
            f"{seed}/{model}": pool.submit(run_subject, model, seed, options.injuries)
            for seed in options.seeds
            for model in options.models
        }
        for name, run in runs.items():
            new, seconds = run.result()
            trials += new
            for trial in new:
                print(json.dumps(asdict(trial)), file=log, flush=True)
            checking = sum(trial.check_seconds for trial in new)
            judging = sum(trial.judge_seconds for trial in new)
            times = f"{seconds:.0f} CPU-seconds, {checking:.0f} to check and {judging:.0f} to judge"
            print(f"{name}: {len(new)} trials in {times}", file=sys.stderr)
    print(f"All took {time.monotonic() - start:.0f} seconds.", file=sys.stderr)
    return trials


def main():
    options = parse_options()
    if options.trial:
        trials = run_trial(options.trial)
        if not trials:
            sys.exit(f"There is no trial {options.trial}.")
        print(describe(trials[0]), end="\n\n")
    else:
        trials = run_all(options)
    sys.exit(bool(print_report(trials)))


if __name__ == "__main__":
    main()
