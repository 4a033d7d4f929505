"""Runs a pipeline with stock attention and with configs, and reports their time, memory and fidelity."""

ERROR_STEPS = 12  # By default, the most steps of a generation that measures errors.
