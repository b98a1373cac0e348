defaults:
  - profiler: fitprof
  - _self_

features: 256
width: ${features}
