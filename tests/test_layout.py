import re
from pathlib import Path

import weightsmith
from weightsmith.formats.registry import BUILT_IN

SOURCE = Path(weightsmith.__file__).parent
# These are also words for other things: a library, a container of checkpoints, a kind of tensor.
EVERYDAY = {"torch", "torchscript", "safetensors", "sparse", "command", "native", "bundle"}
# checkpoints/ reads and writes containers, and says what a file is that is none of them. The rest speak of
# libraries, and of the arguments and files that users' own code has.
APART = ("formats/", "checkpoints/", "models/", "tracking/", "telemetry.py")
# It watches the libraries' own exporters in users' scripts, and runs what they wrote.
APART += ("record/",)
# It lists the endings of exports, which are no side files.
APART += ("storage/side_files.py",)
# It lists the Hub's tags for formats, which a conversion makes false.
APART += ("storage/model_cards.py",)
# It lists the codes of all warnings.
APART += ("findings.py",)


def lines_that_match(pattern, apart):
    files = (path for path in SOURCE.rglob("*") if path.suffix in (".py", ".html", ".css", ".js"))
    return [
        f"{path.relative_to(SOURCE)}: {line.strip()}"
        for path in files
        if not path.relative_to(SOURCE).as_posix().startswith(apart)
        for line in path.read_text(encoding="utf-8").splitlines()
        if re.search(pattern, line, re.IGNORECASE)
    ]


def test_no_format_is_named_outside_formats():
    words = rf"(?<![a-z])({'|'.join([*BUILT_IN.keys() - EVERYDAY, 'envelope'])})"
    assert lines_that_match(words, ())
    assert lines_that_match(words, APART) == []


def test_every_removal_and_replacement_goes_through_the_rule_of_ownership():
    calls = r"\b(remove_path|replace_path|rmtree|unlink|rmdir|os\.(remove|rename|replace)|shutil\.move)\("
    rule = ("storage/ownership.py", "storage/atomic.py")
    assert lines_that_match(calls, ())
    # Formats work only in the staging folders that they are given.
    assert lines_that_match(calls, (*rule, "formats/")) == []
    # These write only in .weightsmith/ and under a cache's names.
    assert lines_that_match(r"_atomically\(", ("storage/", "engine/project/state.py")) == []


def test_nothing_outside_formats_imports_one_or_asks_for_it_by_name():
    names = "|".join(BUILT_IN)
    uses = rf"""formats\.({names})\b|format['"\]]* (==|!=|in|not in) [({{]?['"]({names})['"]"""
    assert lines_that_match(uses, ())
    # record/ writes recipes, and so names the format for each of a script's files.
    assert lines_that_match(uses, ("formats/", "record/")) == []
    assert lines_that_match(rf"formats\.({names})\b", ("formats/",)) == []
