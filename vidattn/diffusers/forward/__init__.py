"""Runs a forward with the variants, and again where checkpointing recomputes it."""
