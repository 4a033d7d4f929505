"""Finds the denoising step and the run of a forward."""
