"""`trainmedic run`: launches a job, watches it, decides when to warn or stop, and cleans up.

Start at `attempt`, which wires up the rest around one `job`.

- Processes: `front` is the one that the user started. It forks the supervisor, where `launch` has
  the `keeper` start the command, and only then imports `supervision`. `signals`, `group_signals`
  and `job_output` pass on what the job gets and prints.
- Stalls: `stall_watcher` describes their course. `progress_tracker` runs the clock, `stall` keeps
  the snapshots, `stall_evaluator` has them diagnosed, and `policy` has the limits for a warning and
  a stop.
- The end: `stopping` ends what `roles` does not spare, `finalizer` gives the verdict, and
  `restarts` decides whether to try again.
- Unable to stop a job: `progress_monitor` (the timeline, `top`, stragglers and leaks),
  `environment_check` (the doctor) and `coverage` (what cannot be seen).
- For others to read: `notify`, `event_log`, `metrics` and `group_access`.
"""
