# Every argument of ProfilingCallback is a key here: see docs/settings.md.
defaults:
  - fitprof

wait: 5
warmup: 2
active: 3
repeat: 1
