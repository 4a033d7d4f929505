"""Plain data and the checks of it. Nothing here launches a kernel."""

from vidattn.core import versions as versions  # It refuses an old Python or PyTorch.
