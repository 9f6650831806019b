"""A cold build of many tiny artifacts, against the build that follows it and has nothing to do.

python -m benchmarks.cold [--recipes 200] [--rounds 3]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measure import Contender, forget_builds, print_race, program, race
from benchmarks.no_op import ARTIFACTS, weightsmith


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "project")
        idle = weightsmith(root, options.recipes)
        cold = Contender([[program("doit")]], root, lambda: forget_builds(root))
        times = race({"cold": cold, "nothing to do": idle}, options.rounds)
        print_race(f"{options.recipes * len(ARTIFACTS)} tiny artifacts", times, "cold")


if __name__ == "__main__":
    main()
