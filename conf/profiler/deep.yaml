# Everything, for a run that is there to be examined.
defaults:
  - default

active: 5
repeat: 2
with_stack: true
with_flops: true
print_table: true
trace_ranks: all
trace_on_slowdown: 2.0
transforms: true
benchmark: true
