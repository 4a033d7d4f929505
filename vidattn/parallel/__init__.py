"""Attention over a sequence that is split among processes. The public name is `vidattn.parallel_attention`."""
