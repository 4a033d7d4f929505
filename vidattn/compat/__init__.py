"""Drop-in functions with the signatures of other libraries. docs/compat.md lists where they differ on purpose."""

from vidattn.compat.flash import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from vidattn.compat.fsa import FSA_topk_sparse_attention
from vidattn.compat.longcat import flash_attn_bsa, flash_attn_bsa_3d
from vidattn.compat.softpick import parallel_softpick_attn

__all__ = [
    "FSA_topk_sparse_attention",
    "flash_attn_bsa",
    "flash_attn_bsa_3d",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "parallel_softpick_attn",
]
