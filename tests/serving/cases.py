"""The toy that the engines' stand-ins run: each layer adds the self-attention of its tokens to them."""

import torch

import vidattn

HEADS, HEAD_DIM, LAYERS, STEPS = 2, 16, 2, 3
DIM, GRID = HEADS * HEAD_DIM, vidattn.Grid(3, 7, 9)  # Two ranks must pad it.

BSA = {"type": "bsa", "sparsity": 0.7, "chunk": [1, 4, 4]}
# Each fact that a host fills in changes the result: the grid, the layer and the step.
RULES = {
    "attention": BSA,
    "overrides": [
        {"layers": [1], "attention": BSA | {"sparsity": 0.4}},
        {"steps": {"last": "33%"}, "attention": BSA | {"sparsity": 0.9}},
    ],
}
AUTO = {"preset": "auto", "min_tokens": 0}


def noise(tokens=GRID.tokens, seed=0):
    return torch.randn(1, tokens, DIM, generator=torch.Generator().manual_seed(seed))


def heads(x):
    return x.unflatten(-1, (HEADS, HEAD_DIM))


def sdpa(q, k, v):
    return vidattn.build({"type": "dense"})(q, k, v)


def guided(forward, x, step):
    """Takes a step, given `forward(x, step, branch)`."""
    wanted, unwanted = (forward(x, step, branch) for branch in range(2))
    return (unwanted + 3 * (wanted - unwanted)) / 2


def prompt(branch):
    return 0.05 * noise(1, seed=100 + branch)


@torch.no_grad()
def expected(config, x, grid=GRID, **options):
    """Runs the toy on an `AttentionSchedule` that is told everything."""
    schedule = vidattn.AttentionSchedule(config, LAYERS, dim=DIM, heads=HEADS, head_dim=HEAD_DIM, **options)

    def forward(x, step, branch):
        x = x + prompt(branch)
        for layer in range(LAYERS):
            at = dict(layer=layer, step=step, steps=STEPS, branch=branch, grid=grid, hidden_states=x, **options)
            x = x + schedule(*[heads(x)] * 3, **at).flatten(2)
        return x

    for step in range(STEPS):
        x = guided(forward, x, step)
    return x
