import pytest

from weightsmith.storage.urls import public_url, redact, without_secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:secret@host.test/a.pt", "https://host.test/a.pt"),
        ("https://token@host.test/a.pt", "https://host.test/a.pt"),
        ("https://me@mail.test:se@cret@host.test/a.pt", "https://host.test/a.pt"),
        ("https://me:se?cr#et@host.test/a.pt?sig=1", "https://host.test/a.pt"),
        ("https://host.test:8443?to=me@mail.test", "https://host.test:8443"),
        ("s3://KEY:se/cr+et@bucket/a.pt", "s3://bucket/a.pt"),
        ("https://host.test/a.pt?X-Amz-Signature=abc&b=it's", "https://host.test/a.pt"),
        ("https://host.test/a.pt#token=abc", "https://host.test/a.pt"),
        (
            "url='https://a.test/x?sig=1', or ftp://u:p@b.test/y.",
            "url='https://a.test/x', or ftp://b.test/y.",
        ),
        ("s3://bucket/a.pt?versionId=3/L4k.x_Y+z", "s3://bucket/a.pt?versionId=3/L4k.x_Y+z"),
        ("https://host.test/a.pt?sig=abc&versionId=v1&x=y.", "https://host.test/a.pt?versionId=v1."),
        ("hf://me:token@org/net/a.pt", "hf://org/net/a.pt"),
    ],
)
def test_secrets_are_taken_out(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "hf://org/net@refs/pr/1/model.safetensors",
        "hf://gpt2@main/model.safetensors",
        "https://host.test:8443/net@2/a.pt",
        "http://[::1]:80/net@2/a.pt",
        "is it runs/a@b.pt? yes",
    ],
)
def test_text_without_secrets_stays(text):
    assert redact(text) == text


def test_a_space_does_not_end_a_whole_url():
    assert public_url("https://me:pass word@host.test/my net.pt?sig=a b.") == "https://host.test/my net.pt"


def test_secrets_that_a_library_quotes_on_their_own_are_taken_out():
    url = "https://me:p%40ssword@host.test/a.pt?sig=abcdef"
    assert without_secrets("bad p@ssword for /a.pt?sig=abcdef", url) == "bad ... for /a.pt?..."
