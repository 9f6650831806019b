import pytest

from weightsmith.toolchains.wording import gist


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("It takes 1 dynamic dimension. This may occur when ", "It takes 1 dynamic dimension."),
        ("Bad rank. Expected 3 but got 4", "Bad rank. Expected 3 but got 4"),
        ("A line that\n  goes on.\n\nFor more, set a variable.", "A line that goes on."),
        ("The checks failed:\n\n  no such axis\n\nDetails", "The checks failed: no such axis"),
        ("No kernel.\nWhile executing %sort : [num_users=1]", "No kernel."),
        (
            "Exception from src/a.cpp:9:\nCheck 'ok' failed at src/b.cpp:3:\nNo port",
            "Check 'ok' failed: No port",
        ),
        ("It failed in the TorchScript interpreter.\nTraceback of it\nValueError: odd", "ValueError: odd"),
        ("\x1b[91mRed\x1b[0m", "Red"),
        ("", ""),
    ],
)
def test_the_gist_of_a_message(message, expected):
    assert gist(message) == expected


def test_a_long_message_ends_with_a_sentence_and_a_long_sentence_keeps_its_end():
    assert gist("This is one of many sentences. " * 99).endswith("many sentences.")
    shortened = gist(f"The graph {'node ' * 999}has no output.")
    assert len(shortened) < 900 and shortened.startswith("The graph") and shortened.endswith("has no output.")
