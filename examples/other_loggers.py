"""The figures in TensorBoard and in a CSV file, without MLflow. Run `tensorboard --logdir logs`."""

import lightning
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from unchanged_script import Regressor

from fitprof import ProfilingCallback

if __name__ == "__main__":
    loggers = [TensorBoardLogger("logs", "board"), CSVLogger("logs", "table")]
    callback = ProfilingCallback(loggers=True, mlflow=False)
    trainer = lightning.Trainer(
        max_epochs=1, logger=loggers, callbacks=callback, log_every_n_steps=10
    )
    trainer.fit(Regressor())
