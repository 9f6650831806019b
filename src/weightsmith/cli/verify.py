"""`weightsmith verify`: check a release against its manifest and its signature."""

import argparse
import dataclasses
import json
from pathlib import Path

from weightsmith.release.verify.folder import verify_release
from weightsmith.text import counted

_SIGNATURE_TEXTS = {
    "absent": "It is not signed.",
    "unchecked": "Its signature was NOT checked: that needs Weightsmith's 'signing' extra.",
    "valid": "Its signature fits the key that came with it ({}).\n"
    "That doesn't show who signed it: give a key that you trust with --key.",
    "trusted": "It is signed with the key that you gave ({}).",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a release, such as releases/1.2.0")
    parser.add_argument("--key", metavar="FILE", type=Path, help="require a signature by this public key")
    parser.add_argument("--signature", metavar="FILE", type=Path, help="default: DIR/model.sig")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Print the problems, or that the release is intact. Returns 1 if there are problems."""
    result = verify_release(arguments.folder, arguments.key, arguments.signature)
    if arguments.json:
        version = result.release.version if result.release else None
        data = {
            "ok": not result.problems,
            "version": version,
            "files": result.files,
            "signature": result.signature,
            "fingerprint": result.fingerprint,
            "problems": [dataclasses.asdict(problem) for problem in result.problems],
        }
        print(json.dumps(data, indent=1))
    elif result.problems:
        print(*result.problems, sep="\n")
        print(f"{arguments.folder} fails: {counted(len(result.problems), 'problem')}")
    else:
        print(f"{arguments.folder} is intact: {counted(result.files, 'file')} match its manifest.")
        print(_SIGNATURE_TEXTS[result.signature].format(f"SHA-256 {result.fingerprint}"))
    return int(bool(result.problems))
