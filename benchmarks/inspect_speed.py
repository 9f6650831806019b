"""`weightsmith inspect` on a training checkpoint against `import torch`, and its growth with the tensors.

python -m benchmarks.inspect_speed [--parameters N] [--tensors N]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.checkpoints import GPT2_PARAMETERS, flat_checkpoint, training_checkpoint
from benchmarks.measure import Contender, peak_megabytes, print_race, program, race
from weightsmith.text import format_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parameters", type=int, default=GPT2_PARAMETERS)
    parser.add_argument("--tensors", type=int, default=100_000, help="the most tensors in a file")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def weightsmith(*words: str | Path) -> Contender:
            return Contender([[program("weightsmith"), *words]], folder)

        path = training_checkpoint(folder / "training.pt", arguments.parameters)
        contenders = {
            "import torch": Contender([[sys.executable, "-c", "import torch"]], folder),
            "weightsmith inspect": weightsmith("inspect", path),
            "weightsmith inspect --stats": weightsmith("inspect", "--stats", path),
            "weightsmith diff, with itself": weightsmith("diff", path, path),
        }
        title = f"A training checkpoint of {format_size(path.stat().st_size)}"
        print_race(title, race(contenders, arguments.rounds), "import torch")
        for name, contender in contenders.items():
            print(f"  {name:<44} {peak_megabytes(contender):8.0f} MB at most")
        path.unlink()

        counts = [max(arguments.tensors // factor, 1) for factor in (100, 10, 1)]
        files = {f"{count:,} tensors": flat_checkpoint(folder / f"{count}.pt", count, 16) for count in counts}
        times = race({name: weightsmith("inspect", file) for name, file in files.items()}, arguments.rounds)
        print_race("weightsmith inspect", times, next(reversed(times)))


if __name__ == "__main__":
    main()
