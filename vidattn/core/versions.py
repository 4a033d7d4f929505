"""The lowest versions of what pip does not install with vidattn. Importing this checks Python's and PyTorch's.

pip would replace an old PyTorch, perhaps with a build for no GPU, so pyproject.toml sets no bound on it.
ComfyUI loads the package without pip, so this file must also run on the Pythons that it refuses.
"""

import platform
import re

import torch

LOWEST = {"python": "3.11", "torch": "2.11", "triton": "3.6", "diffusers": "0.43", "huggingface_hub": "1.32"}


def is_too_old(name: str, version: str) -> bool:
    """Compares the first two numbers, so that a nightly or a vendor's build counts as its release."""
    found, lowest = ([int(number) for number in re.findall(r"\d+", text)[:2]] for text in (version, LOWEST[name]))
    return found < lowest


if is_too_old("python", platform.python_version()):
    raise ImportError(f"vidattn needs Python {LOWEST['python']} or later, and this is {platform.python_version()}.")
if is_too_old("torch", torch.__version__):
    raise ImportError(
        f"vidattn needs PyTorch {LOWEST['torch']} or later, and this is {torch.__version__}. It has changed nothing. "
        "Upgrade PyTorch to a build for your GPU, with the command from pytorch.org or with ComfyUI's updater."
    )
