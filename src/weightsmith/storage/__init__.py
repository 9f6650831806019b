"""Files on disk and elsewhere: stamps, digests, atomic writes, locks and downloads."""
