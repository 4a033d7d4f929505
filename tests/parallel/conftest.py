import os
import sys

import pytest


@pytest.fixture(scope="session")
def cpu_environment():
    """For child processes: no GPU even where there is one, one thread each, and gloo on the loopback interface."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    return os.environ | hidden | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "HF_HUB_OFFLINE": "1"}
