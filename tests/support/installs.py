"""Installs slurmtune as a user would, away from the checkout."""

import sys
import sysconfig
import venv

from localcluster.machine import run


def install_outside_checkout(folder, source):
    """Returns the folder of its commands. pip builds a wheel from `source`; the dependencies are borrowed."""
    venv.create(folder / "env")
    packages = next(folder.glob("env/lib/*/site-packages"))
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
    run(sys.executable, "-m", "pip", "--python", folder / "env", "install", "--no-deps", *folder.glob("*.whl"))
    # A folder named in a .pth file has its own .pth files ignored, so the editable install stays out of sight.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "env/bin"
