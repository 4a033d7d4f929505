import contextlib

import torch


@contextlib.contextmanager
def no_host_sync():
    """Within the block, anything that makes the host wait for the GPU raises."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
