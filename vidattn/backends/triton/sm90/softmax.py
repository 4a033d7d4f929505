"""Online softmax that looks for a row's maximum only when it must.

A row keeps the maximum of its first step for as long as its weights stay far from overflow. Their sum, which is
needed anyway, tells when they do not. So most steps take no maximum and rescale nothing. FlashAttention-4
(Zadouri et al.) also lets the maximum lag, but takes it at every step.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from vidattn.backends.triton.sm90.warpgroup import operand_layout
from vidattn.backends.triton.softmax import SoftmaxParams, rectify
from vidattn.core.softmax import Softmax


def choose_rescale_threshold(softmax: Softmax, dtype: torch.dtype) -> float:
    """Returns the sum of one thread's terms in one step from which a row's maximum is raised.

    A maximum that lags changes softpick's weights by a share of up to `eps`, so with a large one it never lags.
    """
    if (softmax.softpick_eps or 0.0) > 1e-5:
        return -1.0
    return 2.0**14 if dtype == torch.float16 else 2.0**40


@gluon.jit
def thread_sums(terms: gl.tensor) -> gl.tensor:
    """Sums each row in four parts, one for each of the threads that share it: [64, 4]."""
    return gl.sum(gl.sum(terms.reshape(64, terms.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def scale_rows(tile: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return tile * gl.convert_layout(factor, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def raised_max(row_max: gl.tensor, scores: gl.tensor, softmax: SoftmaxParams) -> gl.tensor:
    return gl.maximum(row_max, gl.max(scores, 1) * softmax.scale_log2)


@gluon.jit
def exponentiate(
    scores: gl.tensor, row_max: gl.tensor, softmax: SoftmaxParams, cfg: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Returns the weights for `round_weights`, and the `thread_sums` of their terms."""
    weights, terms = rectify(gl.exp2(scores * softmax.scale_log2 - row_max[:, None]), row_max, cfg, False)
    return weights, thread_sums(terms)


@gluon.jit
def round_weights(weights: gl.tensor, dtype: gl.constexpr, width: gl.constexpr, cfg: gl.constexpr) -> gl.tensor:
    """Returns weights as the operand of a product with so many columns. Rounding clamps softpick's at no cost."""
    if cfg.SOFTPICK and dtype == gl.float16:
        rounded = gl.inline_asm_elementwise(
            "cvt.rn.relu.f16x2.f32 $0, $2, $1;", "=r,f,f", [weights], gl.float16, True, 2
        )
    elif cfg.SOFTPICK:
        rounded = gl.inline_asm_elementwise(
            "cvt.rn.relu.bf16x2.f32 $0, $2, $1;", "=r,f,f", [weights], gl.bfloat16, True, 2
        )
    else:
        rounded = weights.to(dtype)
    return gl.convert_layout(rounded, operand_layout(width))


@gluon.jit
def update_max(
    scores: gl.tensor, row_max: gl.tensor, sums: gl.tensor, rescale_threshold: gl.tensor, softmax: SoftmaxParams
) -> tuple[gl.tensor, gl.tensor]:
    """Returns the new maxima, and the factor for what came before. No row's result depends on the rows beside it."""
    outgrown = gl.convert_layout(gl.max(sums, 1), row_max.type.layout, assert_trivial=True) > rescale_threshold
    new_max = gl.where(outgrown, raised_max(row_max, scores, softmax), row_max)
    return new_max, gl.exp2(row_max - new_max)
