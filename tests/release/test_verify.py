import hashlib
import json
import os
import shutil

import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519
from model_signing import verifying

from tests.project import Project
from tests.release.releasing import add_net, contents, make_key, release, reseal
from weightsmith.cli.main import main
from weightsmith.errors import WeightsmithError
from weightsmith.release import manifest
from weightsmith.release.verify import signing
from weightsmith.release.verify.folder import verify_release


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("signer"))
    add_net(project)
    make_key(project / "key.pem")
    release(project, "release.sign.key=key.pem", "release.archive=zip")
    return project


@pytest.fixture
def signed(original, tmp_path):
    return shutil.copytree(original / "releases/1.0", tmp_path / "renamed")


@pytest.fixture
def folder(signed):
    for name in ("model.sig", "model.pub"):
        (signed / name).unlink()
    return signed


def problems(folder, *key):
    return [(problem.kind, problem.path) for problem in verify_release(folder, *key).problems]


def test_every_file_is_named_and_no_other_when_it_changes_or_goes(folder):
    assert problems(folder) == []
    for name, data in contents(folder).items():
        for spoiled in (data[:-2] + bytes([data[-2] ^ 1]) + data[-1:], b""):
            (folder / name).write_bytes(spoiled)
            assert problems(folder) == [("changed", name)]
        (folder / name).unlink()
        assert problems(folder) == [("missing", name)]
        (folder / name).write_bytes(data)


def test_the_command_names_all_problems_at_once(folder, capsys):
    assert main(["verify", str(folder)]) == 0 and "not signed" in capsys.readouterr().out
    (folder / "net/stripped.pt").write_bytes(b"other")
    (folder / "README.md").unlink()
    (folder / "net/bins/.hidden").touch()
    (folder / "red\x1b[31m").touch()
    assert main(["verify", str(folder)]) == 1
    lines = [line.split(None, 1) for line in capsys.readouterr().out.splitlines()[:-1]]
    expected = [["missing", "README.md"], ["extra", "net/bins/.hidden"], ["changed", "net/stripped.pt"]]
    assert lines == [*expected, ["extra", r"red\x1b[31m"]]
    assert main(["verify", str(folder), "--json"]) == 1
    assert len(json.loads(capsys.readouterr().out)["problems"]) == 4


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs links and named pipes")
def test_links_and_pipes_are_named_and_never_opened(folder, tmp_path):
    shutil.move(folder / "README.md", tmp_path)
    (folder / "README.md").symlink_to(tmp_path / "README.md")
    (folder / "loop").symlink_to(folder)
    (folder / "report.html").unlink()
    os.mkfifo(folder / "report.html")
    assert problems(folder) == [("changed", "README.md"), ("extra", "loop"), ("changed", "report.html")]


def test_a_manifest_that_names_a_file_outside_is_damaged(folder):
    reseal(folder, lambda data: data["files"].append({"path": "../x", "size": 0, "sha256": "0" * 64}))
    (problem,) = verify_release(folder).problems
    assert problem.path == "manifest.json" and "outside the release" in problem.detail


def test_what_is_no_release_gets_a_message(folder, original, tmp_path, monkeypatch):
    (tmp_path / "web").mkdir()
    (tmp_path / "web/manifest.json").write_text("[" * 100_000)
    reseal(folder, lambda data: data.update(schema_version=2))
    for path, message in {
        tmp_path / "nothing": "there is no folder",
        tmp_path / "web": "is not a release",
        original / "releases": r"Did you mean .*1\.0",
        original / "releases/1.0.zip": "unpack an archive first",
        folder: "Upgrade Weightsmith",
    }.items():
        with pytest.raises(WeightsmithError, match=message):
            verify_release(path)
    monkeypatch.setattr(manifest, "MAX_BYTES", 10)
    with pytest.raises(WeightsmithError, match="larger than 10 bytes"):
        verify_release(folder)


def test_a_signature_is_model_signings_own(signed, original):
    key = original / "key.pub"
    verifying.Config().use_elliptic_key_verifier(public_key=key).verify(signed, signed / "model.sig")
    trusted, valid = verify_release(signed, key), verify_release(signed)
    assert (trusted.signature, trusted.problems, valid.signature, valid.problems) == (
        "trusted",
        [],
        "valid",
        [],
    )
    assert valid.fingerprint == hashlib.sha256(key.read_bytes()).hexdigest()


def test_a_bad_signature_is_named_with_its_cause(signed, original, tmp_path):
    def fault(*key):
        (problem,) = verify_release(signed, *key).problems
        assert (problem.kind, problem.path) == ("bad signature", "model.sig")
        return problem.detail

    assert "another key" in fault(make_key(tmp_path / "other.pem"))
    good = (signed / "model.sig").read_text()
    bundle = json.loads(good)
    payload = bundle["dsseEnvelope"]["payload"]
    for text, cause in (
        (good.replace(payload, "AAAA" + payload[4:]), "altered"),
        ("", "damaged"),
        ("[]", "damaged"),
    ):
        (signed / "model.sig").write_text(text)
        assert cause in fault()
    (signed / "model.sig").write_text(good)
    (signed / "net/stripped.pt").write_bytes(b"other")
    reseal(signed)
    assert "not the files that were signed" in fault() == fault(original / "key.pub")


def test_a_signature_that_is_gone_or_another_signers_is_noticed(signed, original, tmp_path):
    (signed / "model.sig").unlink()
    assert problems(signed) == [("missing", "model.sig")]
    (signed / "model.pub").unlink()
    assert problems(signed, original / "key.pub") == [("missing", "model.sig")]
    make_key(tmp_path / "other.pem")
    signing.SigningKey(tmp_path, "other.pem").sign(signed)
    assert problems(signed) == [] and problems(signed, original / "key.pub") == [
        ("bad signature", "model.sig")
    ]


def test_an_unpacked_archive_is_verified_with_the_signature_beside_it(original, tmp_path):
    shutil.unpack_archive(original / "releases/1.0.zip", tmp_path)
    result = verify_release(tmp_path / "1.0", original / "key.pub", original / "releases/1.0/model.sig")
    assert (result.signature, result.problems) == ("trusted", [])
    with pytest.raises(WeightsmithError, match="not a public elliptic-curve key"):
        verify_release(tmp_path / "1.0", original / "key.pem")


def test_signing_later_adds_two_files_and_never_replaces_a_signature(project, monkeypatch):
    add_net(project)
    before = contents(release(project))
    public = make_key(project / "key.pem", password=b"sesame")
    with pytest.raises(WeightsmithError, match="Set WEIGHTSMITH_SIGNING_PASSWORD"):
        release(project, "release.sign.key=key.pem")
    monkeypatch.setenv("WEIGHTSMITH_SIGNING_PASSWORD", "sesame")
    after = contents(folder := release(project, "release.sign.key=key.pem"))
    assert after == before | {"model.sig": after["model.sig"], "model.pub": public.read_bytes()}
    assert verify_release(folder, public).signature == "trusted"
    make_key(project / "other.pem")
    with pytest.raises(WeightsmithError, match="has a signature already"):
        release(project, "release.sign.key=other.pem")
    assert contents(release(project, "release.sign.key=key.pem")) == contents(release(project)) == after
    make_key(project / "other.pem", ed25519.Ed25519PrivateKey.generate())
    with pytest.raises(WeightsmithError, match="not an elliptic-curve key on P-256"):
        release(project, "release.sign.key=other.pem")


def test_without_the_extra_nothing_is_taken_for_checked(signed, original, monkeypatch):
    monkeypatch.setattr(signing, "can_sign", lambda: False)
    assert verify_release(signed).signature == "unchecked"
    with pytest.raises(WeightsmithError, match="'signing' extra"):
        verify_release(signed, original / "key.pub")
    with pytest.raises(WeightsmithError, match="'signing' extra"):
        release(original, "release.sign.key=key.pem")
