"""What the tests of PyTorch's transforms share."""

import torch
from torch import func
from torch.autograd import forward_ad, functional

from vidattn import Grid

LENGTH, GRID, CHUNK, BOUNDS = 70, Grid(4, 4, 4, start=3), (1, 4, 4), [0, 30, 70]

CONFIGS = {
    "bsa": {"type": "bsa", "sparsity": 0.5, "chunk": CHUNK},
    "cluster": {"type": "cluster", "sparsity": 0.5, "block": 64, "fill": None},
    "nabla": {"type": "nabla", "cdf_threshold": 0.4, "window": (1, 1, 1), "chunk": CHUNK},
    "radial": {"type": "radial", "band": 0.5, "chunk": CHUNK},
    "sla": {"type": "sla", "head_dim": 16, "sparsity": 0.5, "block": 16, "key_block": 16},
    "softpick": {"type": "softpick"},
    "tile": {"type": "tile", "window": (1, 1, 1), "chunk": CHUNK},
    "topk": {"type": "topk", "top_k": 2, "chunk": CHUNK},
    "vsa": {"type": "vsa", "dim": 16, "heads": 1, "head_dim": 16, "sparsity": 0.5, "chunk": CHUNK},
    "fill": {"type": "bsa", "sparsity": 0.5, "chunk": CHUNK, "fill": "centroids"},
    "correction": {"type": "cluster", "sparsity": 0.5, "block": 64, "correction": True},
}


def heads_first(function, *arguments):
    return lambda *tensors: function(*(x.transpose(1, 2) for x in tensors), *arguments).transpose(1, 2)


def assert_same(found, expected):
    torch.testing.assert_close(tuple(found), tuple(expected), atol=2e-5, rtol=2e-5)


def summed(function):
    return lambda x: function(x).sum()


def loss_of(call):
    return lambda *tensors: call(*tensors).square().sum()


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


FORWARD_MODE = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x,))[1],
    "jvp without grad": torch.no_grad()(lambda f, x: func.jvp(f, (x,), (x,))[1]),
    "jvp of vmap": lambda f, x: func.jvp(func.vmap(f), (x[None],), (x[None],))[1],
    "jvp of grad": lambda f, x: func.jvp(func.grad(summed(f)), (x,), (x,))[1],
    "jvp of a pull-back": lambda f, x: func.jvp(func.vjp(f, x)[1], (x,), (x,))[1],
    "dual": dual,
    "dual that needs a gradient": lambda f, x: dual(f, x.clone().requires_grad_()),
    "jacfwd": lambda f, x: func.jacfwd(lambda gain: f(gain * x))(x.new_ones(())),
    "hessian": lambda f, x: func.hessian(lambda gain: f(gain * x).sum())(x.new_ones(())),
    "linearize": lambda f, x: func.linearize(f, x)[1](x),
}

SECOND_ORDER = {
    "grad of grad": lambda f, x: func.grad(summed(func.grad(summed(f))))(x),
    "hvp": lambda f, x: functional.hvp(summed(f), x, x)[1],
    "vhp": lambda f, x: functional.vhp(summed(f), x, x)[1],
    "jvp by double backward": lambda f, x: functional.jvp(f, x, x)[1],
}
