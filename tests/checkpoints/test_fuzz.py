from tests.checkpoints import fuzz
from weightsmith.checkpoints.readers.zip_archive import ZipMember


def test_mutants_are_read_or_refused(tmp_path):
    outcomes, failures = fuzz.fuzz(tmp_path, seed=0, cases=600)
    assert not failures, "\n".join(failures)
    assert min(outcomes["read"], outcomes["refused"]) > 60


def test_the_harness_notices_an_unchecked_crc(tmp_path, monkeypatch):
    monkeypatch.setattr(ZipMember, "_check", lambda self, crc: None)
    monkeypatch.setattr(fuzz, "mutate_bytes", lambda data, chance: data.replace(b"\x80\x3f", b"\x81\x3f"))
    _, failures = fuzz.fuzz(tmp_path, seed=0, cases=60)
    assert any("damage went unnoticed" in failure for failure in failures)
