import os

import pytest

from weightsmith.tracking.facts import Observer
from weightsmith.tracking.path_names import display_name, escape, is_utf8, locate, unescape


@pytest.mark.parametrize("name", ["data/café.txt", "100%41 \\xe9.txt", "$TORCH_HOME/hub/a b"])
def test_a_utf8_name_is_stored_as_it_is(name):
    assert escape(name) == unescape(name) == display_name(name) == name and is_utf8(name)


@pytest.mark.parametrize("raw", [b"data/caf\xe9.txt", b"/srv/\xff%41 \xc3\xa9", b"~/.a/\x80"])
def test_any_other_name_is_escaped_and_comes_back(raw):
    stored = escape(os.fsdecode(raw))
    assert stored.encode() and not is_utf8(stored)
    assert os.fsencode(unescape(stored)) == raw
    assert display_name(stored) == raw.decode(errors="backslashreplace")


def test_a_name_that_an_earlier_release_stored_leads_to_the_same_file(tmp_path):
    stored = "é 5%41/caf\0e9.txt"
    assert locate(stored, tmp_path) == tmp_path / "é 5%41" / os.fsdecode(b"caf\xe9.txt")
    assert display_name(stored) == "é 5%41/caf\\xe9.txt"


def test_a_listing_leaves_out_a_written_file_whatever_its_name(tmp_path):
    name = os.fsdecode(b"caf\xe9.log")
    assert Observer(tmp_path, ()).listing(f".//{escape(name)}", [name, "a"]) == '["a"]'
