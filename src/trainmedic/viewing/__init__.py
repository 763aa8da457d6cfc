"""Looks at a running job through its run folder, from any host that has it."""
