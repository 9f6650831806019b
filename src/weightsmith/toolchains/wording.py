"""Shortening what a library says about its failure, so that no sentence is left half."""

import re

_COLOR_CODE = re.compile(r"\x1b\[[\d;]*m")
# Where a message goes on with a stack trace or a dump of the graph.
_APPENDIX = re.compile(
    r"^\s*(Traceback \(most|Original traceback|While executing|Exception raised from|frame #\d|graph\()",
    re.MULTILINE,
)
# The place in a library's C++ source, which some give for each level that an error passes.
_SOURCE_PLACE = re.compile(r"Exception from \S+:\d+:|(?<=failed) at \S+:\d+")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)\s+(?=[A-Z])")
_BROKEN_OFF = re.compile(r"(\b(when|if|because|that|with|and|or|of|the|to)|[,:])$")
# In characters: no further sentence is added past the first, and one that is longer loses its middle.
_ENOUGH = 400
_LONGEST_SENTENCE = 1000


def gist(message: str) -> str:
    """The start of an error's message as whole sentences on one line."""
    message = _COLOR_CODE.sub("", message).strip()
    if "TorchScript interpreter" in message:
        # The interpreter's own traceback comes first, and the cause last.
        message = message.splitlines()[-1]
    message = _APPENDIX.split(message)[0] or message
    sentences = _SENTENCE_END.split(_first_paragraph(_SOURCE_PLACE.sub("", message)))
    if len(sentences) > 1 and _BROKEN_OFF.search(sentences[-1]):
        sentences.pop()
    text = _without_middle(sentences[0])
    for sentence in sentences[1:]:
        if len(text) + len(sentence) > _ENOUGH:
            break
        text += f" {sentence}"
    return text.rstrip(",:")


def as_sentence(text: str) -> str:
    """The text with a full stop, so that another sentence can follow."""
    if not text or text.endswith((".", "!", "?")):
        return text
    return f"{text}."


def _first_paragraph(message: str) -> str:
    """One that ends in a colon only introduces the next, so that belongs to it."""
    words: list[str] = []
    for paragraph in re.split(r"\n\s*\n", message):
        words += paragraph.split()
        if words and not words[-1].endswith(":"):
            break
    return " ".join(words)


def _without_middle(sentence: str) -> str:
    """A very long sentence holds a list or a dump, and its cause may come at either end."""
    if len(sentence) <= _LONGEST_SENTENCE:
        return sentence
    start = sentence[:_ENOUGH].rpartition(" ")[0]
    end = sentence[-_ENOUGH:].partition(" ")[2]
    return f"{start} […] {end}"
