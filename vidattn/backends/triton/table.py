"""The table of attention kernels, and the one place where a call's kernel is chosen."""

import enum
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.backends.triton import gpu, key_splits
from vidattn.backends.triton.arguments import query_slots, sequence_count
from vidattn.backends.triton.memory import fits_tma
from vidattn.backends.triton.passes.unowned import fill_unowned
from vidattn.backends.triton.tiles import padded_head_dim
from vidattn.backends.triton.traversal import SLOT_ALIGNMENT
from vidattn.core.capabilities import Architecture
from vidattn.core.layouts import Band, Blocks, Tokens
from vidattn.core.params import AttentionParams, InputGrads, Output, OutputGrads


class Feature(enum.Flag):
    """What a call may ask of a kernel."""

    TOKENS = enum.auto()  # the per-token layout
    EIGHT_BIT = enum.auto()
    FP32 = enum.auto()
    SHORT_SEQUENCES = enum.auto()  # packed ones, so short that padding each to a tile would double their memory
    DROPOUT = enum.auto()
    SOFTCAP = enum.auto()
    DETERMINISTIC = enum.auto()
    SMALL_BLOCKS = enum.auto()  # below 64 tokens
    NARROW_HEAD = enum.auto()  # a head size up to 32
    WIDE_HEAD = enum.auto()  # one above 128
    UNEQUAL_HEADS = enum.auto()  # Those of q and v round up to different powers of two.
    UNALIGNED = enum.auto()  # TMA cannot read a tensor that the kernel streams.
    HUGE = enum.auto()  # 2^31 query slots or more
    DENSE_EIGHT_BIT = enum.auto()  # In 8 bits, every block is kept and there are no centroids.


NONE, ALL = Feature(0), ~Feature(0)


class Kernel(NamedTuple):
    """A kernel takes a call that has all the features of `needs`, and no others but those of `allows`."""

    name: str  # as `vidattn.record` reports it
    module: str  # with a function `forward` or `backward`. It is imported only once it is chosen
    runs_on: Callable[[Architecture], bool]
    needs: Feature
    allows: Feature


def _anywhere(architecture: Architecture) -> bool:
    return True


def _int8(architecture: Architecture) -> bool:
    return architecture.int8


def _wgmma(architecture: Architecture) -> bool:
    return architecture.wgmma


_SM90_FORWARD = Feature.DETERMINISTIC | Feature.UNEQUAL_HEADS | Feature.HUGE
_SM90_ANY_STRIDES = _SM90_FORWARD | Feature.UNALIGNED

# The first row that takes a call runs it. The portable kernels take any call that the others leave.
FORWARD = (
    Kernel("per-token", "sm90.tokens", _wgmma, Feature.TOKENS, _SM90_ANY_STRIDES | Feature.WIDE_HEAD),
    Kernel("per-token", "tokens.forward", _anywhere, Feature.TOKENS, ALL),
    Kernel(
        "hopper-8bit", "sm90.eight_bit_dense", _wgmma, Feature.EIGHT_BIT | Feature.DENSE_EIGHT_BIT, _SM90_ANY_STRIDES
    ),
    Kernel("hopper-8bit", "sm90.eight_bit", _wgmma, Feature.EIGHT_BIT, _SM90_ANY_STRIDES),
    Kernel("triton-8bit", "portable.forward", _int8, Feature.EIGHT_BIT, ALL),
    Kernel(
        "hopper",
        "sm90.forward",
        _wgmma,
        NONE,
        _SM90_FORWARD | Feature.SOFTCAP | Feature.WIDE_HEAD | Feature.SHORT_SEQUENCES,
    ),
    Kernel("triton", "portable.forward", _anywhere, NONE, ALL & ~Feature.EIGHT_BIT),
)
BACKWARD = (
    Kernel("per-token", "tokens.backward", _anywhere, Feature.TOKENS, ALL),
    Kernel("hopper", "sm90.backward", _wgmma, NONE, Feature.WIDE_HEAD),
    Kernel("triton", "portable.backward", _anywhere, NONE, ALL),
)


def features_of(q: Tensor, v: Tensor, params: AttentionParams, streamed: Sequence[Tensor]) -> Feature:
    """Returns what a call asks for. `streamed` are the tensors that a kernel would read through TMA."""
    layout, widths = params.layout, {padded_head_dim(x.shape[3]) for x in (q, v)}
    keeps_all = isinstance(layout, Blocks) and layout.keeps_all and not layout.fill_group
    query_block = layout.query_block if isinstance(layout, Blocks) else 64
    present = {
        Feature.TOKENS: isinstance(layout, Tokens),
        Feature.EIGHT_BIT: params.eight_bit is not None,
        Feature.FP32: q.dtype == torch.float32,
        Feature.SHORT_SEQUENCES: sequence_count(layout) * SLOT_ALIGNMENT.value > q.shape[1],
        Feature.DROPOUT: params.dropout is not None,
        Feature.SOFTCAP: params.softmax.softcap > 0,
        Feature.DETERMINISTIC: params.deterministic,
        Feature.SMALL_BLOCKS: not isinstance(layout, Band) and min(query_block, layout.key_block) < 64,
        Feature.NARROW_HEAD: min(widths) < 64,
        Feature.WIDE_HEAD: max(widths) > 128,
        Feature.UNEQUAL_HEADS: len(widths) > 1,
        Feature.UNALIGNED: not all(map(fits_tma, streamed)),
        Feature.HUGE: q.shape[0] * q.shape[2] * query_slots(q, layout) >= 2**31,
        Feature.DENSE_EIGHT_BIT: keeps_all and params.eight_bit is not None,
    }
    return Feature(sum(feature.value for feature, holds in present.items() if holds))


def choose(table: Sequence[Kernel], features: Feature) -> Kernel:
    """Returns the first kernel that takes a call on the current GPU."""
    architecture = gpu.architecture()
    if Feature.EIGHT_BIT in features:
        architecture.check_eight_bits()
    return next(
        kernel
        for kernel in table
        if kernel.runs_on(architecture) and kernel.needs in features and features in kernel.needs | kernel.allows
    )


def _module(kernel: Kernel) -> Any:
    return importlib.import_module(f"{__package__}.{kernel.module}")


def forward(plan: Plan, q: Tensor, k: Tensor, v: Tensor, params: AttentionParams, into: Output) -> str:
    kernel = choose(FORWARD, features_of(q, v, params, (k, v)))
    if isinstance(band := params.layout, Band):
        fill_unowned(plan, band.query_bounds, *into)
    if isinstance(band, Band) and (splits := key_splits.count_splits(plan, q, k, params)) > 1:
        parts = key_splits.empty_parts(plan, into, splits)
        _module(kernel).forward(plan, q, k, v, params._replace(layout=band._replace(splits=splits)), parts)
        key_splits.join(plan, parts, into)
    else:
        _module(kernel).forward(plan, q, k, v, params, into)
    return kernel.name


def backward(
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    params: AttentionParams,
    output: Output,
    grads: OutputGrads,
    into: InputGrads,
) -> None:
    params = params._replace(deterministic=params.deterministic or plan.target.deterministic)
    streamed = [k, v]
    if not isinstance(params.layout, Blocks):  # With blocks, a pass copies these two where it must.
        q, out_grad = (x if x.stride(3) == 1 else plan.contiguous(x) for x in (q, grads.out))
        grads, streamed = grads._replace(out=out_grad), [q, k, v, out_grad]
    if isinstance(band := params.layout, Band):
        for bounds, grad in zip((band.query_bounds, band.key_bounds, band.key_bounds), into, strict=True):
            fill_unowned(plan, bounds, grad)
    kernel = choose(BACKWARD, features_of(q, v, params, streamed))
    _module(kernel).backward(plan, q, k, v, params, output, grads, into)
