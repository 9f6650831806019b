"""Other Pythons, which have no Weightsmith."""

import sysconfig
import venv
from pathlib import Path


def bare_python(folder, *paths):
    """It sees the packages in `paths`, but not the editable installs there."""
    venv.create(folder, symlinks=True)
    (site_packages(folder) / "others.pth").write_text("".join(f"{path}\n" for path in paths))
    return folder / "bin" / "python"


def site_packages(folder):
    return Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
