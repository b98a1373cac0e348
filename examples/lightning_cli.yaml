trainer:
  max_epochs: 1
  logger: false
  callbacks:
    - class_path: fitprof.ProfilingCallback
      init_args:
        wait: 1
