"""Room in torch.compile for the graphs of a config's variants.

Each variant has graphs of its own, so that a CUDA graph replays the right one. PyTorch limits the graphs of one
function, and the blocks of a model all share theirs, so a config would use up the room that stock leaves for sizes.
"""

import torch


class _Raised(int):
    """A limit that a forward has raised. In torch 2.11 all threads share the limit, and must not raise it twice."""


def raise_limit(settings: int) -> int | None:
    """Gives each setting twice the stock model's graphs, as two grids may have one length. Returns the old limit."""
    limit = torch.compiler.config.recompile_limit
    if isinstance(limit, _Raised):
        return None
    torch.compiler.config.recompile_limit = _Raised(2 * settings * limit)
    return limit


def restore_limit(limit: int | None) -> None:
    """Undoes `raise_limit`, given its result."""
    if limit is not None:
        torch.compiler.config.recompile_limit = limit
