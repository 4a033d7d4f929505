"""How each stock processor normalises and rotates q and k, for the kernel that does both.

A processor fits if it does nothing to q and k between their norms and their RoPE, and skips RoPE when given no angles.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from vidattn.core.norm_rope import Rope
from vidattn.diffusers.internals import H3_ROPE

Tables = tuple[Tensor, Tensor]  # cos and sin


def _wan(attn: Any, tables: Tables) -> Rope:
    """Takes `[..., S, 1, D]`, of which the stock code reads one cos and one sin for each pair."""
    return Rope(tables[0][..., ::2], tables[1][..., 1::2])


def _neighbours(cos: Tensor, sin: Tensor) -> Rope:
    """Takes `[..., S, H or 1, D]`, where adjacent channels form a pair."""
    return Rope(cos[..., ::2], sin[..., ::2], second=(cos[..., 1::2], sin[..., 1::2]))


def _for_all_heads(attn: Any, tables: Tables) -> Rope:
    """Takes `[..., S, D]`."""
    return _neighbours(*(x.unsqueeze(-2) for x in tables))


def _after_text(attn: Any, tables: Tables) -> Rope:
    return _for_all_heads(attn, tables)._replace(at_end=True)


def _helios(attn: Any, tables: Tensor) -> Rope:
    """Takes `[B, S, 2 * D]`: cos and then sin."""
    cos, sin = tables.unsqueeze(-2).chunk(2, -1)
    return _wan(attn, (cos, sin))


def _halves(attn: Any, tables: Tables) -> Rope:
    """Takes `[S, rotated channels]`, where each channel of the first half forms a pair with one of the second."""
    (cos, second_cos), (sin, second_sin) = (x.unsqueeze(-2).chunk(2, -1) for x in tables)
    return Rope(cos, sin, split=True, second=(second_cos, second_sin))


def _ltx(attn: Any, tables: Tables) -> Rope:
    """Takes `[B, S, H * D]`."""
    return _neighbours(*(x.unflatten(-1, (attn.heads, -1)) for x in tables))


def _ltx2(attn: Any, tables: Tables, for_keys: Tables | None) -> Rope | None:
    """Split RoPE has `[B, H, S, D / 2]`."""
    if for_keys is not None:
        return None
    if attn.rope_type == "split" and tables[0].ndim == 4:
        return Rope(tables[0].transpose(1, 2), tables[1].transpose(1, 2), split=True)
    return _ltx(attn, tables) if attn.rope_type == "interleaved" else None


def _anyflow(attn: Any, tables: dict[str, Tensor]) -> Rope | None:
    """Takes complex `[B, 1, S, D / 2]`."""
    turns = tables["query"].transpose(1, 2)
    return Rope(turns.real, turns.imag) if tables["key"] is tables["query"] else None


def _matrices(attn: Any, matrices: Tensor, *for_keys: Tensor) -> Rope | None:
    """Takes `[..., S, 1, D / 2, 2, 2]`."""
    if any(x is not matrices for x in for_keys):
        return None
    return Rope(matrices[..., 0, 0], -matrices[..., 0, 1], second=(matrices[..., 1, 1], matrices[..., 1, 0]))


class NormRopeCode(NamedTuple):
    """What the kernel must know of one processor's code.

    Attributes:
        digests: `digest_of` the code, in each version of diffusers that was checked. Other code runs as it is.
        functions: those that rotate. They are in the processor's module, or else in `diffusers.models.embeddings`.
        arguments: the processor's arguments that hold the angles.
        rope: reads the angles, given the layer and those arguments. It gives None if q and k have different ones.
        axes: those of q and k when the norms get them. C stands for the channels of all heads.
        norms: the names of q's and k's norms in the layer.
        video: the processor's argument that holds the tokens to rotate.
    """

    digests: str
    functions: tuple[str, ...]
    arguments: tuple[str, ...]
    rope: Callable[..., Rope | None] | None
    axes: str = "BSHD"
    norms: tuple[str, str] = "norm_q", "norm_k"
    video: str = "hidden_states"


_APPLY, _ROTARY, _IMAGE = ("apply_rotary_emb",), ("rotary_emb",), ("image_rotary_emb",)
_LTX2 = ("apply_interleaved_rotary_emb", "apply_split_rotary_emb"), ("query_rotary_emb", "key_rotary_emb"), _ltx2, "BSC"
_KANDINSKY_NORMS = "query_norm", "key_norm"

# By the name of the processor's class.
PROCESSORS = {
    "AnyFlowAttnProcessor": NormRopeCode("79a77f3f", _APPLY, _ROTARY, _anyflow, "BSC"),
    "CogVideoXAttnProcessor2_0": NormRopeCode("f839f679 74037970", _APPLY, _IMAGE, _after_text, "BHSD"),
    # It always rotates by itself, so only the norms are replaced.
    "Cosmos3AttnProcessor": NormRopeCode(
        "598e9a15 15c47225", (), (), None, "SHD", ("norm_added_q", "norm_added_k"), "gen_seq"
    ),
    "CosmosAttnProcessor2_0": NormRopeCode("1c645560 371f2a63", _APPLY, _IMAGE, _halves, "BHSD"),
    "EasyAnimateAttnProcessor2_0": NormRopeCode("8d750dd6 1620af4d", _APPLY, _IMAGE, _after_text, "BHSD"),
    "FusedCogVideoXAttnProcessor2_0": NormRopeCode("ba49d918 cc1bd79d", _APPLY, _IMAGE, _after_text, "BHSD"),
    "HeliosAttnProcessor": NormRopeCode("880e6f15", ("apply_rotary_emb_transposed",), _ROTARY, _helios, "BSC"),
    "HunyuanVideo15AttnProcessor2_0": NormRopeCode("92636d1e e3cb566c", _APPLY, _IMAGE, _for_all_heads),
    "HunyuanVideoAttnProcessor2_0": NormRopeCode("8837dd15 65c44899", _APPLY, _IMAGE, _for_all_heads),
    "Kandinsky5AttnProcessor": NormRopeCode("511c1f87", (), _ROTARY, _matrices, "BSHD", _KANDINSKY_NORMS),
    "Kandinsky6AttnProcessor": NormRopeCode(
        "6d63e0e3", ("apply_rotary",), ("rotary_emb", "rotary_emb_kv"), _matrices, "BSHD", _KANDINSKY_NORMS
    ),
    "KandinskyS2VAttnProcessor": NormRopeCode(
        "48ddb40b", ("apply_rotary",), _ROTARY, _matrices, "SHD", _KANDINSKY_NORMS
    ),
    "LTX2AudioVideoAttnProcessor": NormRopeCode("fc22908e 85ff3326", *_LTX2),
    "LTX2PerturbedAttnProcessor": NormRopeCode("450c0501 e0627505", *_LTX2),
    "LTXVideoAttnProcessor": NormRopeCode("5fa8b8d8 379bba7a", _APPLY, _IMAGE, _ltx, "BSC"),
    "MiniMaxH3AttnProcessor": NormRopeCode("39cdad60", (H3_ROPE,), _ROTARY, _halves),
    "MochiAttnProcessor2_0": NormRopeCode("f97a28f0", (), _IMAGE, lambda attn, tables: Rope(*tables)),
    "MotifVideoAttnProcessor2_0": NormRopeCode("286a9f33 8ef59bdf", _APPLY, _IMAGE, _for_all_heads),
    "PAN2AttnProcessor": NormRopeCode("a3e1ec05 1079e44b", _APPLY, _ROTARY, _for_all_heads),
    "SkyReelsV2AttnProcessor": NormRopeCode("bef05f29", (), _ROTARY, _wan, "BSC"),
    "WanAttnProcessor": NormRopeCode("11f2c660", (), _ROTARY, _wan, "BSC"),
}
