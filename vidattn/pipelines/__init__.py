"""Loads a diffusers pipeline for a command line, calls it, and writes its video."""
