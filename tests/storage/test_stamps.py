import os
import types

import msgspec

from weightsmith.storage.stamps import stamp


def test_stamps_of_128_bit_inodes_can_be_stored_and_told_apart(monkeypatch):
    def stored(inode):
        status = types.SimpleNamespace(st_size=1, st_mtime_ns=-(11 * 10**18), st_ctime_ns=2, st_ino=inode)
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", lambda path: status)
            return msgspec.msgpack.encode(stamp("a"))

    assert len({stored(inode) for inode in (5, 2**100 + 5, 2**101 + 5, 2**100 + 6)}) == 4
