"""The two back ends: Triton for CUDA and ROCm tensors, and PyTorch for all others."""

from vidattn.backends import eager, readiness
from vidattn.backends.plan import Plan
from vidattn.backends.protocol import Backend


def backend_of(plan: Plan) -> Backend:
    """Returns the back end for a plan's device. Triton is imported only where it is needed."""
    if plan.target.backend == "eager":
        return eager
    readiness.check(plan.target.device)
    import vidattn.backends.triton as triton

    return triton
