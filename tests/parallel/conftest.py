import os
import subprocess
import sys

import pytest
from filelock import FileLock

from tests import ROOT
from tests.helpers import processes


@pytest.fixture(scope="session")
def cpu_environment():
    return processes.cpu_environment()


@pytest.fixture(scope="session")
def launch_once(tmp_path_factory):
    """Runs a module that writes its results to a folder: once, also when several pytest workers ask for them."""

    def launch(name, module, environment, *arguments):
        base = tmp_path_factory.getbasetemp()
        folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                folder.mkdir()
                command = [sys.executable, "-m", module, folder, *arguments]
                subprocess.run(command, cwd=ROOT, env=environment, check=True)
        return folder

    return launch
