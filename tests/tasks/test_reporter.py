import io

import pytest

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
