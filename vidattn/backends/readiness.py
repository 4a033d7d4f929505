"""Tells before a run whether the kernels can be built for a device, and what to do if they cannot."""

import functools
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

from vidattn.core import settings
from vidattn.core.capabilities import MIN_GPU, architecture_of
from vidattn.core.versions import LOWEST, is_too_old


class KernelsUnavailable(RuntimeError):
    """The kernels cannot run on a device. The message has the cause and the remedy."""


def check(device: torch.device) -> None:
    """Raises `KernelsUnavailable` if calls on this device would need kernels that cannot be built."""
    if (found := fault(device)) is not None:
        raise KernelsUnavailable(found)


def fault(device: torch.device) -> str | None:
    """Returns the message that `check` raises, or None. A GPU is tried once in a process, with one tiny kernel."""
    if device.type != "cuda" or settings.current().backend == "eager":
        return None
    cause = _cause(device)
    return cause and f"vidattn cannot run its kernels on {device}: {cause}"


def is_old_gpu(device: torch.device) -> bool:
    """Tells whether the fault is the GPU itself, which no install can mend."""
    return device.type == "cuda" and architecture_of(device) is None


@functools.cache
def _cause(device: torch.device) -> str | None:
    if is_old_gpu(device):
        return f"they need {MIN_GPU}, such as an RTX 30 or an A100. On this one, use the stock attention."
    try:
        import triton
    except Exception as error:  # A library that does not load is an OSError on some systems.
        return f"Triton cannot be imported ({error}). {_how_to_install()}"
    if is_too_old("triton", triton.__version__):
        return f"they need Triton {LOWEST['triton']} or later, and this is {triton.__version__}. {_how_to_install()}"
    try:
        from vidattn.backends.triton import probe

        with torch.cuda.device(device):
            probe.build()
    except Exception as error:
        if "out of memory" in str(error):
            raise  # It may pass, so it must not be remembered.
        cache = triton.knobs.cache.dir
        remedy = _missing_tool() or f"Update the GPU's driver, and see that Triton can write its cache, {cache}."
        return f"Triton cannot compile. {remedy} Then restart Python. Triton said: {type(error).__name__}: {error}"
    return None


def _how_to_install() -> str:
    if sys.platform == "win32":
        return (
            "Install the triton-windows that matches your PyTorch, and the Visual C++ Redistributable. "
            "docs/install.md has the commands."
        )
    return "Install PyTorch's CUDA or ROCm wheel again, which brings the Triton that matches it."


def _missing_tool() -> str | None:
    """Names what Triton lacks to build its launcher, which is a C extension of Python."""
    version, is_windows = sysconfig.get_python_version(), sys.platform == "win32"
    headers, chosen = Path(sysconfig.get_path("include")), os.environ.get("CC")
    remedies = []
    if chosen is not None and not shutil.which(chosen):
        remedies.append(f"The variable CC is {chosen!r}, which is no program: correct it or unset it.")
    elif chosen is None and not is_windows and not any(map(shutil.which, ("gcc", "clang"))):  # Windows' brings one.
        remedies.append("It needs a C compiler: install gcc, as with `apt install gcc`, or set CC to one.")
    if is_windows and not ((headers / "Python.h").is_file() and (headers.parent / "libs").is_dir()):
        remedies.append(f"It needs the folders include and libs of a full Python {version}, in {headers.parent}.")
    elif not (headers / "Python.h").is_file():
        remedies.append(f"It needs Python's headers: install them, as with `apt install python{version}-dev`.")
    return " ".join(remedies) or None
