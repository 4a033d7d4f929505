"""Drop-in functions with the signatures of other libraries. docs/compat.md lists where they differ on purpose."""

from vidattn.compat.longcat import flash_attn_bsa, flash_attn_bsa_3d

__all__ = ["flash_attn_bsa", "flash_attn_bsa_3d"]
