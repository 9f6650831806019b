import pytest

from weightsmith.errors import WeightsmithError
from weightsmith.storage.secrets import Secrets

URL = (
    "https://me:pass word@host.test/resnet.pt?name=resnet50&X-Amz-Signature=ab%2Fcdef&token=resnet&t=opaque7"
)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"can't open {URL}, sorry", "can't open https://host.test/resnet.pt, sorry"),
        ("No such file: 'https:/me:pass word@host.test/a'", "No such file: 'https:/***host.test/a'"),
        ("retries exceeded with url: /a?X-Amz-Signature=ab/cdef", "retries exceeded with url: /a?***"),
        ("Authorization: Bearer ab%2Fcdef", "Authorization: Bearer ***"),
        ("see ftp://u:p@other.test/x?y", "see ftp://other.test/x"),
        # Neither an ordinary value, nor one that the public part holds anyway, nor part of a word.
        ("resnet50 from resnet, by compass words", "resnet50 from resnet, by compass words"),
    ],
)
def test_secrets_are_hidden_in_any_form(text, shown):
    assert Secrets({"source": [URL]}).hide(text) == shown


def test_a_url_is_found_inside_an_argument():
    assert Secrets("--from=https://host.test/a?sig=hunter2 -v").hide("bad key hunter2") == "bad key ***"


def test_a_variable_is_hidden_if_a_query_was_made_from_it():
    secrets = Secrets(URL, "https://host.test/a?epoch=3&sig=x1")
    shown = [secrets.hide(value, is_variable=True) for value in ("opaque7", "x1", "3", "other")]
    assert shown == ["***", "***", "3", "other"]


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_file_with_a_secret_is_refused_however_it_is_cut_into_blocks(size):
    def screened(text):
        data = text.encode()
        blocks = (data[at : at + size] for at in range(0, len(data), size))
        return b"".join(Secrets(URL).screen("a.bin", blocks))

    assert screened("https://host.test/resnet.pt") == b"https://host.test/resnet.pt"
    with pytest.raises(WeightsmithError, match=r"a\.bin holds the password or signature"):
        screened(f"metadata: {URL}")
