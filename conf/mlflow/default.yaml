tracking_uri: null  # MLFLOW_TRACKING_URI, else sqlite:///mlflow.db where the command was started
experiment: fitprof
run_name: null  # the overrides
