"""The hosts in serving engines. An engine calls its function in `plugins.py`, and nothing here depends on an engine."""
