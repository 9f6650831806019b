"""Signing with a local key, in the format of sigstore's model-signing. Nothing here uses the network."""

import hashlib
import os
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from weightsmith.errors import WeightsmithError, missing_extra
from weightsmith.release.manifest import (
    CHECKSUMS,
    HUB_PATHS,
    PUBLIC_KEY,
    SIGNATURE,
    SIGNATURE_FILES,
    is_hub_snapshot,
    read_limited,
)
from weightsmith.storage.paths import is_desktop_file

PASSWORD_VARIABLE = "WEIGHTSMITH_SIGNING_PASSWORD"
# Maps modules to their packages. model-signing imports the other two without declaring them.
_PACKAGES = {"model_signing": "model-signing", "certifi": "certifi", "OpenSSL": "pyopenssl"}
_CURVES = ("secp256r1", "secp384r1", "secp521r1")
_MAKE_ONE = "Make one with: openssl ecparam -name prime256v1 -genkey -noout -out key.pem"


def can_sign() -> bool:
    """Whether the `signing` extra is installed."""
    return all(map(find_spec, _PACKAGES))


def not_installed(feature: str) -> WeightsmithError:
    """The error for a feature that needs the `signing` extra. It names the first missing package."""
    for module, package in _PACKAGES.items():
        if not find_spec(module):
            return missing_extra(feature, package, "signing")
    return missing_extra(feature, "model-signing", "signing")


class SigningKey:
    """The private key in the project's file `name`. A key that model-signing can't use is refused."""

    def __init__(self, root: Path, name: str) -> None:
        if not can_sign():
            raise not_installed("release.sign")
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        if "PRIVATE KEY" in name:
            raise WeightsmithError("release.sign.key takes the path of a key's file, not the key itself")
        self._path = root / name
        if not self._path.is_file():
            from weightsmith.engine.sources.opening import missing_file

            raise missing_file("release.sign.key", name, root)
        content = read_limited(self._path)
        self._password: Any = None
        if b"ENCRYPTED" in content:
            self._password = os.fsencode(os.environ.get(PASSWORD_VARIABLE, ""))
        try:
            public = load_pem_private_key(content, self._password).public_key()
        except (ValueError, TypeError, UnsupportedAlgorithm):
            if self._password is not None:
                problem = f"is encrypted. Set {PASSWORD_VARIABLE} to its password."
            else:
                problem = f"is not a private key in PEM format. {_MAKE_ONE}"
            raise WeightsmithError(f"release.sign.key: {name} {problem}") from None
        if not _has_usable_curve(public):
            raise WeightsmithError(
                f"release.sign.key: {name} is not an elliptic-curve key on P-256, P-384 or P-521. {_MAKE_ONE}"
            )
        # The public key, in PEM format.
        self.public = _pem(public)

    def sign(self, folder: Path) -> None:
        """Write the signature of the folder's files, and the public key, into it."""
        config = _config("signing").use_elliptic_key_signer(private_key=self._path, password=self._password)
        config.set_hashing_config(_hashing(SIGNATURE_FILES)).sign(folder, folder / SIGNATURE)
        (folder / PUBLIC_KEY).write_bytes(self.public)


def read_public_key(path: Path) -> bytes | None:
    """The public key in normalized PEM format, or None if the file holds no usable public key."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    try:
        key = load_pem_public_key(read_limited(path))
    except (ValueError, UnsupportedAlgorithm):
        return None
    if not _has_usable_curve(key):
        return None
    return _pem(key)


def fingerprint(public: bytes) -> str:
    """The public key's SHA-256, as `sha256sum model.pub` prints it."""
    return hashlib.sha256(public).hexdigest()


def signature_fault(folder: Path, signature: Path, public: bytes) -> str | None:
    """Why the signature is not valid for the folder's files and this public key, or None if it is."""
    from cryptography.exceptions import InvalidSignature

    with tempfile.TemporaryDirectory() as scratch:
        # model-signing takes a key only as a file.
        key = Path(scratch, PUBLIC_KEY)
        key.write_bytes(public)
        config = _config("verifying").use_elliptic_key_verifier(public_key=key)
    ignored = (*SIGNATURE_FILES, *HUB_PATHS, *_desktop_files(folder))
    hashing = _hashing(ignored).set_allow_symlinks(is_hub_snapshot(folder))
    try:
        config.set_hashing_config(hashing).verify(folder, signature)
    except InvalidSignature:
        return "it was altered, or made with another key"
    except OSError as error:
        return f"{error.filename} can't be read"
    except Exception as error:
        # The library's failures differ only in their messages, and its parsers raise many types.
        if str(error).startswith("Key mismatch"):
            return "it was made with another key"
        if str(error).startswith(("Signature mismatch", "Cannot use")):
            return "these are not the files that were signed"
        return "it is damaged, or not in model-signing's format"
    return None


def _desktop_files(folder: Path) -> list[str]:
    """What Finder or Explorer has added to a release, such as .DS_Store."""
    listed = read_limited(folder / CHECKSUMS) if (folder / CHECKSUMS).is_file() else b""
    files = (path for path in folder.rglob("*") if is_desktop_file(path.name) and path.is_file())
    names = (file.relative_to(folder).as_posix() for file in files)
    return [name for name in names if os.fsencode(f"  {name}\n") not in listed]


def _config(module: str) -> Any:
    """A new Config of one of model-signing's modules, which are optional and so imported on use."""
    return import_module(f"model_signing.{module}").Config()


def _hashing(ignored: tuple[str, ...]) -> Any:
    """The configuration that hashes every file but these."""
    return _config("hashing").set_ignored_paths(paths=ignored, ignore_git_paths=False)


def _has_usable_curve(public: Any) -> bool:
    return hasattr(public, "curve") and public.curve.name in _CURVES


def _pem(public: Any) -> bytes:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    return bytes(public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
