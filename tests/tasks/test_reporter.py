import io
from types import SimpleNamespace

import pytest
from doit.exceptions import TaskFailed

from weightsmith.engine.results import Result, ShownResult
from weightsmith.tasks import reporter
from weightsmith.tasks.progress import Board, Terminal, wrapped


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("word", reporter._STYLES)
def test_a_terminal_has_the_colour_of_each_kind_of_line(monkeypatch, word):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert Terminal(Screen()).styled(word, reporter._STYLES[word]).startswith("\033[")


def verdict(checks, **fields):
    return ", ".join(
        reporter.verdict_phrases(ShownResult(Result("a:b", "built", ""), checks=checks, **fields))
    )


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


RECIPE = "distilbert-base-uncased-finetuned-sst-2-english"
FAILURE = "check failed: " + "the outputs differ, " * 8 + "see https://a:secret@host/b\nlog: int8.log"


def lines_of_a_build(monkeypatch, stream, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(reporter, "board", Board())
    checks = {"outputs": {"error": 0.00028, "samples": 8, "real": True}, "top1": {"agreement": 0.99}}
    result = Result(f"{RECIPE}:half", "built", "first build")
    shown = ShownResult(result, size=134_000_000, source_size=268_000_000, checks=checks, seconds=2.1)
    printer = reporter.Reporter(stream, {})
    printer.add_success(SimpleNamespace(name=result.task, meta={"weightsmith": True, "report": shown}))
    printer.add_failure(
        SimpleNamespace(name=f"{RECIPE}:int8", meta={"weightsmith": True}), TaskFailed(FAILURE)
    )
    return stream.getvalue().splitlines()


def test_a_narrow_terminal_gets_the_figures_below_the_name(monkeypatch):
    lines = lines_of_a_build(monkeypatch, Screen(), 80)
    assert lines[:4] == [
        f"built     {RECIPE}:half  (first build)",
        "          134 MB  50% of source  2.1 s  ok, error 0.00028, 8 real samples,",
        "          top-1 99%",
        f"failed    {RECIPE}:int8",
    ]
    assert max(map(len, lines)) <= 80
    assert " ".join(lines[4:]).split() == FAILURE.replace("a:secret@", "").split()


@pytest.mark.parametrize(("stream", "columns"), [(io.StringIO, 80), (Screen, 300)])
def test_a_pipe_or_a_wide_terminal_gets_one_line(monkeypatch, stream, columns):
    built, failed, log = lines_of_a_build(monkeypatch, stream(), columns)
    assert built == (
        f"built     {RECIPE}:half   134 MB   50% of source   2.1 s  "
        "ok, error 0.00028, 8 real samples, top-1 99%  (first build)"
    )
    assert failed.startswith(f"failed    {RECIPE}:int8  check failed") and log == "          log: int8.log"


def test_a_command_in_a_message_is_not_broken():
    text = "It fails, so try `weightsmith tune a:b` or run: pip install 'a b'"
    assert wrapped(text, 18) == ["It fails, so try", "`weightsmith tune a:b`", "or run:", "pip install 'a b'"]
