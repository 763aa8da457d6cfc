"""Diagnoses a running job that was started without trainmedic.

`session` is the entry point. It reads the host's `process_table`, finds the job in it with `ranks`
and `job_processes`, and has the `observer` watch it until there is a verdict. The `sampler` reads
its threads from the `kernel` and py-spy, `files` reads its logs and source, and `records` makes
evidence of it all. Only `ending` changes anything.

The launchers and their variables are in `launchers`, and the rules in `diagnose.outside`.
"""
