"""What ComfyUI imports when this folder is in its `custom_nodes`. The library is the folder `vidattn` beside this file.

The library is loaded by its path. With this folder on `sys.path`, `tests` and `examples` would hide other nodes' own.
"""

import importlib.util
import logging
import sys
from pathlib import Path

_LIBRARY = Path(__file__).resolve().parent / "vidattn/__init__.py"


def _load_library() -> None:
    spec = importlib.util.spec_from_file_location("vidattn", _LIBRARY)
    sys.modules["vidattn"] = library = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(library)
        importlib.import_module("vidattn.core")  # It refuses an old Python or PyTorch.
    except BaseException:
        del sys.modules["vidattn"]
        raise


# Beside a checkout named vidattn, `import vidattn` finds this file. The library then takes its place.
if __name__ == "vidattn" or "vidattn" not in sys.modules:
    _load_library()
elif (_loaded := Path(sys.modules["vidattn"].__file__).resolve()) != _LIBRARY:  # A second copy cannot register its ops.
    logging.getLogger("vidattn").warning(
        "The node runs the vidattn in %s, which was imported first, and not that in %s. Keep one of the two: delete "
        "the other folder, or custom_nodes/vidattn_node.py, and run `pip uninstall vidattn`.",
        _loaded.parent,
        _LIBRARY.parent,
    )

if __name__ != "vidattn":
    from vidattn.comfyui import NODE_CLASS_MAPPINGS as NODE_CLASS_MAPPINGS
    from vidattn.comfyui import NODE_DISPLAY_NAME_MAPPINGS as NODE_DISPLAY_NAME_MAPPINGS
