"""The op for a mask of block pairs that the caller gives."""

from typing import NamedTuple

from torch import Tensor

from vidattn.backends.plan import Plan
from vidattn.core.layouts import Blocks
from vidattn.core.order import SerpentineOrder
from vidattn.core.params import InputGrads, Output, OutputGrads
from vidattn.core.patterns import BlockPattern
from vidattn.core.precision import Precision
from vidattn.core.softmax import Softmax
from vidattn.ops import blocks
from vidattn.ops.attention import Inputs
from vidattn.ops.blocks import Blocking, BlockResult, Orders
from vidattn.ops.library import attention_op
from vidattn.ops.orders import TokenOrder, slot_tokens


class _PatternCall(NamedTuple):
    inputs: Inputs
    blocking: Blocking  # of the orders' slots
    keep: Tensor  # bool [B or 1, H or 1, query blocks, key blocks]
    queries: TokenOrder
    keys: TokenOrder


def _orders(plan: Plan, call: _PatternCall) -> Orders:
    tokens = {order: slot_tokens(plan, order) for order in dict.fromkeys((call.queries, call.keys))}
    return Orders(tokens[call.queries], tokens[call.keys], call.queries.is_identity)


def _layout(call: _PatternCall, orders: Orders, result: BlockResult) -> Blocks:
    return blocks.layout_of(call.blocking, orders, result.occupancy, call.keep, call.keep.shape[2] * call.keep.shape[3])


def _forward(plan: Plan, call: _PatternCall, into: BlockResult) -> None:
    orders = _orders(plan, call)
    permuted = blocks.permute(plan, call.inputs, call.blocking, orders, into)
    blocks.forward(plan, call.inputs.q, permuted, call.blocking, _layout(call, orders, into), into)


def _backward(plan: Plan, call: _PatternCall, result: BlockResult, grads: tuple[Tensor, ...], into: InputGrads) -> None:
    orders = _orders(plan, call)
    layout = _layout(call, orders, result)
    blocks.backward(plan, call.inputs.q, call.blocking, orders.keys, layout, result, OutputGrads(*grads), into)


_op = attention_op(
    "pattern",
    _PatternCall,
    BlockResult,
    lambda call: blocks.empty_result(call.inputs, call.blocking),
    _forward,
    _backward,
    differentiable=("output_out", "output_lse"),
    reads_kv=lambda call: False,
)


def ordered_attention(
    inputs: Inputs, keep: Tensor, queries: TokenOrder, keys: TokenOrder, softmax: Softmax, precision: Precision = None
) -> Output:
    """Attends over the kept pairs of blocks, on checked inputs that are not empty."""
    slots = SerpentineOrder.runs(queries.slots, queries.block), SerpentineOrder.runs(keys.slots, keys.block)
    blocking = Blocking(*slots, softmax, keys.block).in_precision(precision, inputs)
    return Output(*_op(_PatternCall(inputs, blocking, keep, queries, keys))[:2])


def pattern_attention(inputs: Inputs, pattern: BlockPattern, softmax: Softmax) -> Output:
    """Attends over the pairs of a pattern, whose blocks are runs of tokens."""
    queries = TokenOrder.runs(inputs.q.shape[1], pattern.query_block)
    keys = TokenOrder.runs(inputs.k.shape[1], pattern.key_block)
    return ordered_attention(inputs, pattern.keep, queries, keys, softmax)
