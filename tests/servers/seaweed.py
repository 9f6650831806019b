"""A real S3 server on loopback: SeaweedFS, if its `weed` is on PATH."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest

from tests.servers.ports import free_ports, wait_until
from weightsmith.processes import GuardedProcess

SECRET = "not-a-real-secret"


def s3_environment(endpoint, key="writer"):
    """Leaves an S3 client no other place to look, for a server or for credentials."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
    }


def use_s3(monkeypatch, endpoint):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_environment(endpoint).items():
        monkeypatch.setenv(name, value)


@contextlib.contextmanager
def seaweed(folder):
    """Gives the endpoint. `writer` may do all and `reader` read; anybody may read the bucket `public`."""
    weed = shutil.which("weed")
    if weed is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("SeaweedFS's weed is not on PATH")
    rights = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": SECRET}], "actions": actions}
        for name, actions in rights.items()
    ]
    identities.append({"name": "anonymous", "actions": ["Read:public", "List:public"]})
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    options = ports | {
        "dir": ".",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "master.electionTimeout": "200ms",
        "master.heartbeatInterval": "50ms",
        "volume.max": 100,
        "volume.minFreeSpace": 0,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with open(folder / "log", "wb") as log:
        command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
        server = GuardedProcess(
            command, cwd=folder, env={"HOME": str(folder)}, stdout=log, stderr=subprocess.STDOUT
        )
    try:
        with pytest.MonkeyPatch.context() as patch:
            use_s3(patch, endpoint)
            wait_until(lambda: _is_ready(server, folder))
        yield endpoint
    finally:
        server.kill()


def _is_ready(server, folder):
    import s3fs

    assert server.process.poll() is None, (folder / "log").read_text()
    system = s3fs.S3FileSystem(skip_instance_cache=True, config_kwargs={"retries": {"total_max_attempts": 1}})
    try:
        for bucket in ("private", "public"):
            with contextlib.suppress(FileExistsError):
                system.mkdir(bucket)
            system.pipe_file(f"{bucket}/ready", b"ready")
    except Exception:
        return False
    return True
