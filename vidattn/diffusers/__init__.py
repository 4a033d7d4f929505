"""Runs the variants inside diffusers' video transformers. The public names are in `vidattn` itself."""
