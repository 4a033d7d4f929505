"""Finds a config for one pipeline by watching it generate. The public names are in `vidattn` itself."""
