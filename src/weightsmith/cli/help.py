"""What `--help` says about each command: its purpose and its examples. Every line fits 80 columns."""

from typing import NamedTuple


class CommandHelp(NamedTuple):
    """The texts for one command. The help of its arguments is in its own module."""

    purpose: str
    # Whole command lines.
    examples: tuple[str, ...]
    # What KEY=VALUE means, for a command that takes it.
    overrides: str = ""


_OVERRIDES = """\
An override, KEY=VALUE, changes a key for this command only, as it does for
doit. The key starts with a recipe's name, project or release:
  net.artifacts.half.dtype=bfloat16    a key of recipes/net.yaml
  project.artifacts_dir=out            a setting of conf/config.yaml
  profile=ci                           the settings in conf/profile/ci.yaml
Quote one that has brackets or spaces: 'net.artifacts=[half,bf16]'"""
_CONVERT_KEYS = """\
An override, KEY=VALUE, sets a key of the artifact, such as dtype, drop or
format, or with `source.` before it, a key of the source. Quote one that has
brackets or a wildcard. A format that needs the model's code needs a recipe."""

COMMANDS = {
    "init": CommandHelp(
        "write a project, and a checkpoint's recipe",
        (
            "weightsmith init checkpoints/last.ckpt",
            "weightsmith init hf://distilbert/distilbert-base-uncased",
            "weightsmith init run.tar --member best.pt",
        ),
    ),
    "record": CommandHelp(
        "turn your script into a recipe",
        (
            "weightsmith record -- python export.py --weights best.pth",
            "weightsmith record --name net -- python -m tools.export",
        ),
    ),
    "inspect": CommandHelp(
        "describe a checkpoint or artifact",
        ("weightsmith inspect last.ckpt", "weightsmith inspect last.ckpt --stats --weights state_dict"),
    ),
    "diff": CommandHelp(
        "compare two files, model folders or releases",
        (
            "weightsmith diff epoch_9.ckpt epoch_10.ckpt",
            "weightsmith diff last.ckpt half.pt --tolerance 0.001",
            "weightsmith diff releases/1.0 releases/1.1",
        ),
    ),
    "convert": CommandHelp(
        "make one artifact, without a project",
        (
            "weightsmith convert last.ckpt model.safetensors",
            "weightsmith convert last.ckpt half.pt dtype=float16 'drop=[aux.*]'",
            "weightsmith convert last.ckpt ema.pt source.weights=state_dict_ema",
        ),
        _CONVERT_KEYS,
    ),
    "formats": CommandHelp(
        "list formats, kinds and missing libraries",
        ("weightsmith formats", "weightsmith formats profile=ci --json"),
        _OVERRIDES,
    ),
    "status": CommandHelp(
        "show what is stale, and why",
        (
            "weightsmith status",
            "weightsmith status net:half net.artifacts.half.dtype=bfloat16",
            "weightsmith status --exit-code",
        ),
        _OVERRIDES,
    ),
    "config": CommandHelp(
        "show a composed recipe",
        ("weightsmith config net", "weightsmith config net --all net.seed=1", "weightsmith config project"),
        _OVERRIDES,
    ),
    "bench": CommandHelp(
        "time artifacts against their source",
        ("weightsmith bench", "weightsmith bench net --threads 4 net.dims.batch=8"),
        _OVERRIDES,
    ),
    "tune": CommandHelp(
        "find the smallest or fastest passing options",
        (
            "weightsmith tune net:small --for size",
            "weightsmith tune net:small --for latency net.artifacts.small.check.top1=0.99",
        ),
        _OVERRIDES,
    ),
    "verify": CommandHelp(
        "check a release against its manifest",
        ("weightsmith verify releases/1.0", "weightsmith verify releases/1.0 --key public.pem"),
    ),
    "reproduce": CommandHelp(
        "rebuild a release, and compare bytes",
        (
            "weightsmith reproduce releases/1.0",
            "weightsmith reproduce releases/1.0 net.source.path=/data/last.ckpt",
        ),
        _OVERRIDES,
    ),
    "cache": CommandHelp(
        "manage the cache",
        (
            "weightsmith cache info",
            "weightsmith cache prune --max-size 5GB",
            "weightsmith cache push project.cache.remote=s3://bucket/cache",
        ),
        _OVERRIDES,
    ),
}

OVERVIEW = f"""\
examples:
  weightsmith init last.ckpt           write a project and a recipe
  doit                                 build what is stale, and check it
  weightsmith status                   see what is stale, and why
  doit release release.version=1.0.0   assemble releases/1.0.0/
  weightsmith convert last.ckpt half.pt dtype=float16

{_OVERRIDES}

For a command's options and examples: weightsmith COMMAND --help"""


def epilog(command: str) -> str:
    """What follows a command's options in its help."""
    texts = COMMANDS[command]
    examples = "\n  ".join(["examples:", *texts.examples])
    return f"{examples}\n\n{texts.overrides}".strip()
