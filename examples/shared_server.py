"""A shared MLflow server with autolog: fitprof joins autolog's run.

MLFLOW_TRACKING_URI=http://your-server:5000 python shared_server.py
"""

import lightning
import mlflow
from unchanged_script import Regressor

from fitprof import ProfilingCallback

if __name__ == "__main__":
    mlflow.set_experiment("shared")
    mlflow.pytorch.autolog(log_models=False, checkpoint=False)
    lightning.Trainer(max_epochs=1, logger=False, callbacks=[ProfilingCallback()]).fit(Regressor())
