defaults:
  - fitprof_train_schema
  - profiler: default
  - model: lenet
  - data: digits
  - trainer: default
  - mlflow: default
  - _self_

task: train  # or estimate, or benchmark
seed: 0
