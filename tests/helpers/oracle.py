"""Attention as the papers define it, with whole score matrices. It shares no code with the package."""

import math
from fractions import Fraction

import torch

ANYWHERE = "cuda" if torch.cuda.is_available() else "cpu"

# Rounding floors, relative to the largest value of the result.
FLOOR = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def weights(q, k, allowed=None, scale=None, softpick=None, softcap=0.0):
    """[B, H, Sq, Sk] and the log of each row's sum. `allowed` broadcasts to that shape, and `softpick` is its eps."""
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    allowed = torch.ones_like(logits, dtype=torch.bool) if allowed is None else allowed.expand_as(logits)
    top = logits.detach().masked_fill(~allowed, -math.inf).amax(3, keepdim=True)
    top = top.nan_to_num(neginf=0.0) if softpick is None else top.clamp(min=0)
    terms = (logits - top).masked_fill(~allowed, -math.inf).exp()
    if softpick is not None:
        terms = (terms - (-top).exp()) * allowed
    total = terms.abs().sum(3, keepdim=True) + (softpick or 0.0)
    safe = total.masked_fill(total == 0, 1)
    return terms.relu() / safe, (top + safe.log()).masked_fill(total == 0, -math.inf)[..., 0]


def attention(q, k, v, allowed=None, dropout=None, **options):
    probabilities, _ = weights(q, k, allowed, **options)
    if dropout is not None:
        probabilities = probabilities * dropout.to(probabilities.dtype)
    return torch.einsum("bhqk,bkhd->bqhd", probabilities, v.repeat_interleave(q.shape[2] // v.shape[2], 2))


def chunk_labels(grid, chunk, length):
    """Each token's block, or -1 for context, by the words of docs/bsa.md."""
    size = math.prod(chunk)
    if grid is None:
        return torch.arange(length) // size
    frames, height, width, start = (*grid, 0)[:4]
    path, rows, columns = [], list(range(height)), list(range(width))
    for first in range(0, frames, chunk[0]):
        slab = range(first, min(first + chunk[0], frames))
        pitch = chunk[1] * (2 if len(slab) <= chunk[0] / 4 else 1)
        for top in range(0, height, pitch):
            path += [(t * height + h) * width + w for w in columns for t in slab for h in rows[top : top + pitch]]
            columns.reverse()
        rows.reverse()
    labels = torch.full((length,), -1)
    labels[torch.tensor(path) + start] = torch.arange(len(path)) // size
    return labels


def bsa_allowed(q, k, query_labels, key_labels, sparsity=None, cdf_threshold=None, key_mask=None):
    device = q.device
    q, k = q.detach().cpu().double(), k.detach().cpu().double()
    key_mask = torch.ones(k.shape[:2], dtype=torch.bool) if key_mask is None else key_mask.cpu()
    allowed = torch.ones(q.shape[0], q.shape[2], q.shape[1], k.shape[1], dtype=torch.bool)
    blocks = int(key_labels.max()) + 1
    for b in range(q.shape[0]):
        members = {j: (key_labels == j) & key_mask[b] for j in range(blocks)}
        for h in range(q.shape[2]):
            keys = k[b, :, h // (q.shape[2] // k.shape[2])]
            means = {j: keys[member].mean(0) for j, member in members.items() if member.any()}
            for i in range(int(query_labels.max()) + 1):
                mean = q[b, query_labels == i, h].mean(0)
                ranked = sorted(means, key=lambda j: -float(mean @ means[j]))
                count = 1 if sparsity is None else max(1, math.floor((1 - Fraction(str(sparsity))) * blocks))
                if cdf_threshold is not None and ranked:
                    mass = (torch.stack([mean @ means[j] for j in ranked]) / q.shape[3] ** 0.5).softmax(0).cumsum(0)
                    count = max(count, int((mass <= cdf_threshold + 1e-12).sum()))
                allowed[b, h, query_labels == i] = torch.isin(key_labels, torch.tensor([-1, *ranked[:count]]))
    return (allowed & key_mask[:, None, None]).to(device)


def inputs(device, queries, keys=None, *, batch=1, heads=2, key_heads=None, size=64, value_size=None, dtype=torch.half):
    generator = torch.Generator().manual_seed(0)
    keys, key_heads = queries if keys is None else keys, key_heads or heads
    shapes = (queries, heads, size), (keys, key_heads, size), (keys, key_heads, value_size or size)
    return [torch.randn(batch, *shape, generator=generator).to(device, dtype) for shape in shapes]


def results(function, tensors, dtype=None):
    """The output and the gradient of each input, for a fixed random gradient of the output."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]
    out = function(*leaves)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def assert_matches(function, reference, tensors, reference_tensors=None):
    """The output and all gradients are within twice plain PyTorch's error against fp64, plus a rounding floor."""
    dtype = tensors[0].dtype
    found = results(function, tensors)
    exact, plain = (results(reference, reference_tensors or tensors, kind) for kind in (torch.float64, dtype))
    for index, (got, want, peer) in enumerate(zip(found, exact, plain, strict=True)):
        name = "the output" if index == 0 else f"the gradient of input {index - 1}"
        assert got.shape == want.shape and got.dtype == peer.dtype, name
        assert got.isfinite().all(), f"{name} is not finite"
        if got.numel():
            bound = 2 * (peer - want).abs().nan_to_num(0, 0).max() + FLOOR[dtype] * want.abs().max().clamp(min=1)
            error = (got - want).abs().max()
            assert error <= bound, f"{name} is off by {error:.2e}, more than {bound:.2e}"
    return found


def window(queries, keys, left=-1, right=-1):
    """[Sq, Sk], with the last query aligned to the last key. -1 is no limit."""
    allowed = torch.ones(queries, keys, dtype=torch.bool)
    allowed = allowed if left < 0 else allowed.triu(keys - queries - left)
    return allowed if right < 0 else allowed.tril(keys - queries + right)


def packed_window(queries, keys, query_bounds, key_bounds, left=-1, right=-1):
    allowed = torch.zeros(queries, keys, dtype=torch.bool)
    for i in range(len(query_bounds) - 1):
        part = allowed[query_bounds[i] : query_bounds[i + 1], key_bounds[i] : key_bounds[i + 1]]
        part.copy_(window(*part.shape, left, right))
    return allowed


def topk_allowed(q, k, labels, own, top, causal=False, key_mask=None, scale=None):
    """`labels` are the keys' blocks, and `own` is each query's nearest key, or -1 for a context query."""
    device = q.device
    q, k = q.detach().cpu().double(), k.detach().cpu().double()
    (batch, queries, heads, size), (_, keys, key_heads, _) = q.shape, k.shape
    key_mask = torch.ones(batch, keys, dtype=torch.bool) if key_mask is None else key_mask.cpu()
    visible = key_mask[:, None] & torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    members = (labels == torch.arange(labels.max() + 1)[:, None]) & key_mask[:, None]
    means = torch.einsum("bnk,bkhd->bnhd", members / members.sum(2, keepdim=True).clamp(min=1).double(), k)
    logits = torch.einsum("bqhgd,bnhd->bhgqn", q.unflatten(2, (key_heads, -1)), means) * (scale or size**-0.5)
    is_open = (visible.double() @ members.double().mT > 0)[:, None]
    is_own = members[:, :, own].mT[:, None]
    rivals = is_open & ~is_own if causal else is_open
    scores = logits.masked_fill(~rivals[:, :, None], -math.inf).softmax(4).sum(2).nan_to_num(0)
    scores = scores.masked_fill(is_own, math.inf).masked_fill(~is_open, -math.inf)
    kept = scores.argsort(descending=True, stable=True).argsort() < top
    allowed = (kept[..., labels] | (labels < 0) | (own < 0)[:, None]) & visible[:, None]
    return allowed.repeat_interleave(heads // key_heads, 1).to(device)


def filled_attention(q, k, v, allowed, groups, key_mask=None, scale=None):
    """Each group of keys that a query skips counts as so many copies of its mean key, with its mean value.

    `groups` labels the keys, as [Sk] or [B, Hk, Sk].
    """
    groups = groups.to(q.device).expand(k.shape[0], k.shape[2], -1)
    valid = torch.ones_like(groups, dtype=torch.bool) if key_mask is None else key_mask[:, None].expand_as(groups)
    together = (groups[..., None] == groups[..., None, :]) & valid[:, :, None]
    averaging = (together / together.sum(3, keepdim=True).clamp(min=1).double()).to(q.dtype)
    key_means, value_means = (torch.einsum("bhij,bjhd->bihd", averaging, x) for x in (k, v))
    skipped = ~allowed & valid.repeat_interleave(q.shape[2] // k.shape[2], 1)[:, :, None]
    keys, values = torch.cat([k, key_means], 1), torch.cat([v, value_means], 1)
    return attention(q, keys, values, torch.cat([allowed, skipped], 3), scale=scale)
