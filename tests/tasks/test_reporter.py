import io

import pytest

from weightsmith.engine.results import Result, ShownResult
from weightsmith.tasks import reporter
from weightsmith.tasks.progress import Terminal


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("word", reporter._STYLES)
def test_a_terminal_has_the_colour_of_each_kind_of_line(monkeypatch, word):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert Terminal(Screen()).styled(word, reporter._STYLES[word]).startswith("\033[")


def verdict(checks, **fields):
    return ", ".join(reporter._verdict(ShownResult(Result("a:b", "built", ""), checks=checks, **fields)))


def test_the_line_says_how_the_outputs_were_compared():
    sizes = {"batch": {"tried": [1, 4]}, "time": {"tried": [1, 3000], "max": 3000}}
    outputs = {"error": 0.01, "samples": 8, "real": True, "synthetic": True, "sizes": sizes}
    checks = {
        "outputs": outputs | {"steps": 32, "computed_in": "float16"},
        "top1": {"agreement": 0.9996, "least": 0.99},
        "cosine": {"similarity": 0.99996, "least": 0.99},
        "accepted": {"warnings": ["noise-samples"]},
    }
    assert verdict(checks) == (
        "ok, error 0.01, 8 built-in samples, 32 steps, computed in float16, top-1 99.9%, cosine 0.9999, "
        "time up to 3000, accepted noise-samples"
    )
    graphs = {name: {"outputs": outputs} for name in ("encoder", "decoder")}
    assert verdict({"outputs": {"error": 0.0}, "graphs": graphs}) == "ok, error 0, time up to 3000"
    assert verdict({}, is_not_run=True) == "ok, not run"
