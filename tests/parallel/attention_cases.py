"""What each rank runs to test `parallel_attention`. A case asserts only after its last transfer."""

import contextlib
import functools
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import vidattn
from tests.helpers import oracle, passes
from vidattn import Grid
from vidattn.backends import eager
from vidattn.config.rules import load
from vidattn.core.settings import override
from vidattn.variants.cluster import timing
from vidattn.variants.registry import VARIANTS

CASES = {}  # name -> (function, the numbers of ranks that run it)
ALL = (2, 3, 4)

GRID = Grid(5, 6, 7, start=5)  # 14 blocks of 16, the last one short
LENGTH = 233  # a prime, which leaves context on both sides
CHUNK = {"chunk": [2, 2, 4]}
BSA = {"type": "bsa", "sparsity": 0.75, **CHUNK}
DENSE, SOFTPICK = {"type": "dense"}, {"type": "softpick"}
SMALL = {
    "bsa": BSA,
    "cluster": {"type": "cluster", "sparsity": 0.5, "block": 64},
    "nabla": {"type": "nabla", "cdf_threshold": 0.4, "window": [1, 1, 1], **CHUNK},
    "radial": {"type": "radial", "band": 0.25, **CHUNK},
    "sla": {"type": "sla", "head_dim": 8, "sparsity": 0.5, "block": 32, "key_block": 16},
    "tile": {"type": "tile", "window": [1, 2, 1], **CHUNK},
    "topk": {"type": "topk", "top_k": 3, **CHUNK},
    "vsa": {"type": "vsa", "dim": 8, "heads": 2, "head_dim": 16},
}
BUILT_IN = [name for name, cls in VARIANTS.items() if cls.__module__.startswith("vidattn.")]


def case(*sizes):
    def add(function):
        CASES[function.__name__] = function, sizes or ALL
        return function

    return add


@functools.cache
def groups(method):
    if method != "both":
        return {method: dist.group.WORLD}
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ring", "ulysses"))
    return {name: mesh.get_group(name) for name in ("ring", "ulysses")}


def even(x):
    return x.tensor_split(dist.get_world_size(), 1)[dist.get_rank()]


def lopsided(x):
    """Rank 0 has nothing, and the last rank has most."""
    return x.tensor_split([0, 1, 20][: dist.get_world_size() - 1], 1)[dist.get_rank()]


def inputs(queries=LENGTH, keys=None, **sizes):
    return oracle.inputs("cpu", queries, keys, **dict(batch=2, heads=2, size=16, dtype=torch.float32) | sizes)


def holes(keys):
    """Scattered holes, and none of the first half of sample 0: some ranks have no valid key there."""
    mask = torch.rand(2, keys, generator=torch.Generator().manual_seed(2)) < 0.8
    mask[0, : keys // 2] = False
    return mask


def compare(method, config, tensors=None, share=even, key_mask=None, around=lambda f: f, **options):
    """The output and gradients are as close to one process's in fp32 as `oracle.assert_matches` demands."""
    layer = vidattn.build(config) if isinstance(config, dict) else config
    tensors, options = tensors or inputs(), {"grid": GRID} | options
    if key_mask is not None:
        tensors[1:] = [x.masked_fill(~key_mask[:, :, None, None], math.nan) for x in tensors[1:]]
    dtype, whole = tensors[0].dtype, functools.partial(layer, key_mask=key_mask, **options)
    exact = oracle.results(whole, tensors, torch.float32)
    plain = exact if dtype == torch.float32 else oracle.results(whole, tensors)

    leaves = [share(x).detach().requires_grad_() for x in tensors]
    options["key_mask"] = None if key_mask is None else share(key_mask)
    out = around(functools.partial(vidattn.parallel_attention, layer, **groups(method), **options))(*leaves)
    grad = torch.randn(exact[0].shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    found = [out, *torch.autograd.grad(out, leaves, share(grad))]
    for name, got, want, peer in zip(("out", "dq", "dk", "dv"), found, exact, plain, strict=True):
        assert got.shape == share(want).shape and got.dtype == dtype, name
        if got.numel():
            bound = 2 * (peer - want).abs().max() + oracle.FLOOR[dtype] * want.abs().max().clamp(min=1)
            error = (got - share(want)).abs().max()
            assert error <= bound, f"{name} is off by {error:.2e}, more than {bound:.2e}"


def add(name, method, config, sizes=ALL, **options):
    """`tensors` and `key_mask` are functions, called when the case runs."""

    def run():
        made = {key: value() if key in ("tensors", "key_mask") else value for key, value in options.items()}
        compare(method, config, **made)

    CASES[f"{method}-{name}"] = run, (4,) if method == "both" else sizes


def sized(*lengths, **sizes):
    return functools.partial(inputs, *lengths, **sizes)


def recomputed(function):
    return functools.partial(checkpoint, function, use_reentrant=False)


MASKED = dict(key_mask=lambda: holes(LENGTH))
GROUPED = dict(tensors=sized(heads=6, key_heads=2, value_size=8), **MASKED)
CROSS = dict(tensors=sized(LENGTH, 131), key_grid=Grid(3, 6, 7), key_mask=lambda: holes(131))

for name in [name for name in BUILT_IN if name != "vsa"]:
    config = SMALL.get(name, {"type": name})
    value_size = config.get("head_dim")
    if name == "sla":
        config = vidattn.build(config)
        torch.nn.init.eye_(config.proj_l.weight)
    add(f"{name}-five-heads", "ulysses", config, (3,), tensors=sized(heads=5, batch=1, value_size=value_size))
    add(f"{name}-grouped-masked", "ulysses", config, (2, 4), **GROUPED)
add("causal-topk", "ulysses", SMALL["topk"] | {"causal": True}, (3,))
add("bounded-cluster", "ulysses", {"type": "cluster", "max_error": 0.4, "block": 64}, (2,), **GROUPED)
add("corrected-cluster", "ulysses", SMALL["cluster"] | {"correction": True}, (2,))
add("bounded-cluster", "ring", {"type": "cluster", "max_error": 0.3, "block": 64}, (2,))
for method in ("ring", "both"):
    add("cluster-grouped-masked", method, SMALL["cluster"] | {"correction": True}, (3,), **GROUPED)

for method in ("ulysses", "ring", "both"):
    for name, config in {"bsa": BSA, "dense": DENSE, "softpick": SOFTPICK}.items():
        if method != "ulysses":
            add(f"{name}-grouped-masked", method, config, ALL if name == "bsa" else (2, 4), **GROUPED)
        add(f"{name}-lopsided", method, config, (3,), share=lopsided, scale=-0.3)
        add(f"{name}-other-keys", method, config, (3,), **CROSS)
        add(f"{name}-bfloat16", method, config, (4,), tensors=sized(dtype=torch.bfloat16))
    add("float16", method, BSA, (2,), tensors=sized(dtype=torch.float16))
    add("checkpointed-one-head", method, BSA, (3,), tensors=sized(heads=1), around=recomputed)
    add("no-valid-key", method, BSA, (2,), key_mask=lambda: holes(LENGTH) & torch.tensor([[True], [False]]))
    add("no-keys", method, BSA, (2,), tensors=sized(9, 0), grid=None)
    add("dense-grid-of-queries-alone", method, DENSE, (2,), tensors=sized(LENGTH, 9))

# With one block a row and no context, all ranks but one hold none of a row's blocks.
ONE_BLOCK = dict(tensors=sized(210), grid=(5, 6, 7))
add("one-block-a-row", "ring", BSA | {"sparsity": 1.0}, **ONE_BLOCK)
add("one-block-a-row-softpick", "ring", BSA | {"sparsity": 1.0, "normalizer": "softpick"}, (3,), **ONE_BLOCK)
add("threshold", "ring", {"type": "bsa", "cdf_threshold": 0.4, **CHUNK}, (3,), **MASKED)
add("key-chunk", "ring", BSA | {"key_chunk": [2, 4, 4]}, (2,), **CROSS)
add("fill", "ring", BSA | {"fill": "centroids"}, (2, 3), **GROUPED)
add("no-grid", "ring", BSA, (2,), grid=None)
add("fewer-blocks-than-ranks", "ring", BSA | {"fill": "centroids"}, tensors=sized(13), grid=None, around=recomputed)
add("default-chunk", "ring", {"type": "bsa", "sparsity": 0.5}, (3,), tensors=sized(545, batch=1), grid=(5, 9, 12))
add("large-eps", "ring", SOFTPICK | {"eps": 0.5}, (3,), **MASKED)
# Each row's sum is a few times eps, so adding it once for each rank would show.
add("eps-once", "ring", SOFTPICK | {"eps": 2e-2}, tensors=sized(12), grid=None, scale=2e-3)
add("softpick-no-valid-key", "ring", SOFTPICK, (2,), key_mask=lambda: torch.zeros(2, LENGTH, dtype=torch.bool))
CAUSAL = SOFTPICK | {"causal": True}
add("causal", "ring", CAUSAL, (2, 3), **MASKED)
add("causal-lopsided", "ring", CAUSAL, (4,), share=lopsided)
add("causal-fewer-keys", "ring", CAUSAL, (3,), tensors=sized(71, 30), grid=None, key_mask=lambda: holes(30))
add("causal-more-keys", "ring", CAUSAL, (4,), tensors=sized(30, 71), grid=None)


@case(3)
def default_eps_is_added_once():
    """All logits are 2^-20, so the sum is 12 of those, beside an eps of 1.05 of them."""
    q, k, v = torch.full((3, 1, 12, 1, 1), 1.0)
    layer = vidattn.build(SOFTPICK)
    out = vidattn.parallel_attention(layer, even(q), even(k), even(v), **groups("ring"), scale=2.0**-20)
    torch.testing.assert_close(out, torch.full_like(out, 12 / (12 + 1e-6 * 2**20)))


class Gated(vidattn.Attention):
    """It has a weight, and leaves q and k without a gradient."""

    def __init__(self):
        super().__init__()
        self.gate = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, q, k, v, **_):
        return self.gate * v.flip(1)


@case(3)
def a_users_variant_trains_with_an_idle_rank():
    layer, (q, k, v) = Gated(), inputs()
    out = vidattn.parallel_attention(layer, even(q), even(k), even(v), **groups("ulysses"))
    out.square().sum().backward()
    dist.all_reduce(layer.gate.grad)
    torch.testing.assert_close(out, even(2 * v.flip(1)))
    torch.testing.assert_close(layer.gate.grad, 4 * v.square().sum())


@case(4)
def a_group_need_not_be_the_world():
    pairs = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    group, layer, tensors = pairs[dist.get_rank() % 2], vidattn.build(BSA), inputs()
    halves = [x.tensor_split(2, 1)[group.rank()] for x in (*tensors, layer(*tensors, grid=GRID))]
    found = [vidattn.parallel_attention(layer, *halves[:3], grid=GRID, **{way: group}) for way in ("ring", "ulysses")]
    torch.testing.assert_close(found, [halves[3]] * 2)


@case(2)
def training_follows_inference_mode_and_autocast():
    layer, (q, k, v), grid = vidattn.build(BSA), map(even, inputs(50)), (2, 5, 5)
    with torch.inference_mode(), torch.autocast("cpu"):
        out = vidattn.parallel_attention(layer, q, k, v.bfloat16(), grid=grid, **groups("ring"))
    compare("ring", BSA, inputs(50), grid=grid)
    assert out.dtype == torch.bfloat16


@case(2)
def the_ring_runs_on_the_triton_kernels():
    from tests import conftest

    def on_kernels(function):
        def run(*leaves):
            stack.enter_context(conftest.on_kernels())
            return function(*leaves)

        return run

    faults = []
    sparse = BSA | {"sparsity": 1.0}
    for config in (sparse | {"normalizer": "softpick"}, sparse | {"fill": "centroids"}, CAUSAL | {"eps": 0.5}):
        with contextlib.ExitStack() as stack:
            try:
                compare(
                    "ring",
                    config,
                    inputs(45, heads=1, batch=1),
                    grid=(3, 3, 5),
                    key_mask=holes(45)[1:],
                    around=on_kernels,
                )
            except AssertionError as fault:
                faults.append((config, fault))
    assert not faults


@contextlib.contextmanager
def watching():
    """Logs transfers and kernels, as (what, bytes sent to other ranks or keys read)."""
    log, all_to_all = [], dist.all_to_all_single

    def send(output, x, arriving, leaving, **options):
        assert output.is_contiguous() and x.is_contiguous() and (sum(arriving), sum(leaving)) == (len(output), len(x))
        work = all_to_all(output, x, arriving, leaving, **options)
        if x.dtype == torch.uint8:
            return work
        log.append(("start", (len(x) - leaving[dist.get_rank()]) * math.prod(x.shape[1:]) * x.element_size()))
        return SimpleNamespace(wait=lambda: (work.wait(), log.append(("wait", 0))))

    kernels = passes.watching(eager, lambda kind, k, params: log.append(("kernel", k.shape[1])))
    with mock.patch.object(dist, "all_to_all_single", send), kernels:
        yield log


def watched(method, config):
    """192 tokens, 12 heads of 16: the logs of both passes, the bytes saved between them, and the bytes of a share."""
    leaves = [even(x).clone().requires_grad_() for x in inputs(192, heads=12, batch=1)]
    saved = {}

    def pack(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with watching() as forward, torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        out = vidattn.parallel_attention(vidattn.build(config), *leaves, grid=(4, 6, 8), **groups(method))
    with watching() as backward:
        out.sum().backward()
    return forward, backward, sum(saved.values()), leaves[0].nbytes


def sent(log):
    return sum(size for what, size in log if what == "start")


@case(2, 4)
def the_ring_overlaps_transfers_and_keeps_one_share():
    ranks = dist.get_world_size()
    for forward, backward, saved, share in [watched("ring", config) for config in (BSA, DENSE, SOFTPICK)]:
        for log in (forward, backward):
            kernels = [n for n, (what, _) in enumerate(log) if what == "kernel"]
            under_way = [sum({"start": 1, "wait": -1}.get(what, 0) for what, _ in log[:n]) for n in kernels]
            assert [log[n][1] for n in kernels] == [192 // ranks] * ranks
            assert min(under_way[:-1]) >= 2, log
        assert saved < 4.25 * share  # q, k, v and the output, with the LSE and the tables


@case(3)
def the_bytes_sent_are_those_in_the_docs():
    ranks = dist.get_world_size()
    ulysses, ring, sparse = (watched(*way) for way in (("ulysses", BSA), ("ring", DENSE), ("ring", BSA)))
    share = ring[3]
    assert sent(ulysses[0]) == sent(ulysses[1]) == 4 * share * (ranks - 1) // ranks
    assert (sent(ring[0]), sent(ring[1])) == (2 * share * (ranks - 1), 4 * share * (ranks - 1))
    means = share // 16 * (ranks - 1)
    assert 0 <= sent(sparse[0]) - sent(ring[0]) - means <= 4 * share
    assert 0 <= sent(sparse[1]) - sent(ring[1]) <= 4 * share


def _odd_calls():
    """What the last rank does differently, and what the others are told."""
    q, k, v = inputs(8)
    usual = dict(layer=vidattn.build(BSA), q=q, k=k, v=v)
    return usual, [
        (dict(q=q[:1], k=k[:1], v=v[:1]), "batch size: rank 0 has 2, but rank . has 1"),
        (dict(k=k[:, :, :1], v=v[:, :, :1]), "heads of q and k"),
        (dict(v=v[..., :8]), "head sizes"),
        (dict(q=q.half(), k=k.half(), v=v.half()), "dtype"),
        (dict(grid=(2, 2, 2)), "agree on grid"),
        (dict(key_grid=(2, 2, 2)), "agree on key_grid"),
        (dict(scale=0.5), "agree on scale"),
        (dict(key_mask=holes(8)), "key_mask"),
        (dict(q=q.clone().requires_grad_()), "gradient"),
        (dict(layer=vidattn.build(DENSE)), "the variant"),
        (dict(layer=vidattn.build(BSA | {"sparsity": 0.5})), "the variant"),
        (dict(layer=vidattn.build(BSA | {"normalizer": "softpick"})), "softpick"),
        (dict(v=v[:, :3]), "v must have the batch size, length"),
        (dict(q=None), "q must be a tensor"),
        (dict(grid="ö" * 5000), "grid must be a Grid"),
        (dict(layer="bsa"), "layer must be a vidattn.Attention"),
    ]


def refusal(**call):
    try:
        vidattn.parallel_attention(**call)
    except (ValueError, TypeError) as error:
        return error


def assert_refusals(found):
    for error, words in found:
        with pytest.raises((ValueError, TypeError), match=words):
            if error is not None:
                raise error


@case()
def ranks_that_disagree_all_get_an_error():
    (usual, odd), last = _odd_calls(), dist.get_rank() == dist.get_world_size() - 1
    found = []
    for method in ("ulysses", "ring", "both")[: 3 if dist.get_world_size() == 4 else 2]:
        found += [(refusal(**usual | groups(method) | (call if last else {})), words) for call, words in odd]
        found.append((refusal(**usual, **groups(method), grid=(9, 9, 9)), "needs 729 tokens"))
        compare(method, BSA, inputs(40), grid=None)  # The group is still in step.
    assert_refusals(found)


@case(2)
def the_ring_refuses_other_variants_by_name():
    class Mine(VARIANTS["bsa"]):
        pass

    call, world = dict(zip("qkv", inputs(8), strict=True)), dist.group.WORLD
    layers = {name: vidattn.build(SMALL[name]) for name in set(BUILT_IN) - {"bsa", "cluster", "dense", "softpick"}}
    layers["Mine"], vsa = Mine(), layers.pop("vsa")
    found = [(refusal(layer=layers[name], **call, ring=world), f"got {name}. Ulysses") for name in sorted(layers)]
    for method in ("ring", "ulysses"):
        found.append((refusal(layer=vsa, **call, **{method: world}), "vsa does not run across ranks"))
    found.append((refusal(layer=Mine(), **call, ring=world, ulysses=world), "only this rank in common"))
    assert_refusals(found)


@case(3)
def eight_bits_run_for_inference_alone():
    layer = vidattn.build({"type": "bsa", "sparsity": 0.5, "chunk": [4, 4, 4], "precision": "8bit"})
    tensors = inputs(size=64, dtype=torch.bfloat16)
    call = dict(zip("qkv", map(even, tensors), strict=True), layer=layer, grid=GRID)
    methods = "ulysses", "ring"
    outs = [vidattn.parallel_attention(**call, **groups(method)) for method in methods]
    call["q"] = call["q"].clone().requires_grad_()
    assert_refusals([(refusal(**call, **groups(method)), "precision 8bit is for inference") for method in methods])
    torch.testing.assert_close(outs, [even(layer(*tensors, grid=GRID))] * 2)


@case(2, 3)
def every_rank_takes_the_first_one_s_timings():
    """The first rank has found the stock attention faster, and the others the sparse one."""
    probes = timing.Probes(*(1e-9 if dist.get_rank() else 100.0,) * 3)
    tensors = inputs(heads=3)
    layer = load({"attention": SMALL["cluster"], "never_slower": True}).rules[0].build()
    with (
        override(times_choices=True),
        mock.patch.object(timing, "times_for", lambda q, v: timing.Times(1.0, probes, None)),
    ):
        out = vidattn.parallel_attention(layer, *map(even, tensors), **groups("ulysses"), grid=GRID)
    torch.testing.assert_close(out, even(vidattn.build(DENSE)(*tensors)))
