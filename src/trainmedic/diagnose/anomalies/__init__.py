"""The rules on faults that never hang or crash.

members      sorts the ranks' samples into the groups within which they can be compared
nonfinite    when the loss, the weights or the loss scale went bad, and on which rank first
crossings    collectives that pair up out of step; `call_order` reads the source for it
arguments    collectives that pair up with different sizes or reductions
drift        DDP replicas whose weights differ
verdict      adds all these to the finding on a job
"""
