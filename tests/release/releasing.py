"""Releases made in this process. Without a model no worker starts, so each takes a moment."""

import contextlib
import hashlib
import json

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.checkpoint_files import save_checkpoint
from weightsmith.engine.activity import Activity
from weightsmith.engine.builder import Builder
from weightsmith.engine.project.project import Project
from weightsmith.release.assemble.release import assemble_release
from weightsmith.release.assemble.selection import included
from weightsmith.release.verify.folder import checksums_bytes

ARTIFACTS = {
    "stripped": {"format": "torch"},
    "half": {"format": "safetensors", "from": "stripped", "dtype": "float16"},
    "bins": {"format": "bins"},
}


def add_net(project, name="net", artifacts=ARTIFACTS, **keys):
    if not (project / "last.ckpt").exists():
        save_checkpoint(project / "last.ckpt")
    project.recipe(name, {"source": {"path": "last.ckpt"}, "artifacts": artifacts} | keys)


def built(project, *overrides, tasks=None):
    """The engine's view of the project, and the plans that it has brought up to date."""
    opened = Project(project.root, overrides)
    plans = opened.select(tasks) if tasks else included(opened, "release")
    with contextlib.closing(Builder(opened)) as builder:
        for plan in opened.select(plan.task for plan in plans):
            result = builder.build(plan, Activity()).result
            assert result.outcome != "failed", result.reason
    return opened, plans


def release(project, *overrides, version="1.0"):
    opened, plans = built(project, f"release.version={version}", *overrides)
    assemble_release(opened, plans)
    return project / opened.settings.release.dir / version


def contents(folder):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_bytes())


def reseal(folder, edit=lambda data: None):
    """Make the manifest and the checksums fit the files again, as a careless mirror might."""
    data = manifest_of(folder)
    for file in data["files"]:
        file["sha256"] = hashlib.sha256((folder / file["path"]).read_bytes()).hexdigest()
    edit(data)
    (folder / "manifest.json").write_text(json.dumps(data))
    digests = {file["path"]: file["sha256"] for file in data["files"]}
    digests["manifest.json"] = hashlib.sha256((folder / "manifest.json").read_bytes()).hexdigest()
    (folder / "SHA256SUMS").write_bytes(checksums_bytes(digests))


def make_key(path, key=None, password=None):
    """Write a private key, and return the path of its public one."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    cipher = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    pem = serialization.Encoding.PEM
    path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, cipher))
    public = path.with_suffix(".pub")
    public.write_bytes(key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo))
    return public
