"""The one line, on a small model. Then run `mlflow ui` in the same folder."""

import lightning
from unchanged_script import Regressor, batches

from fitprof import ProfilingCallback

if __name__ == "__main__":
    trainer = lightning.Trainer(max_epochs=1, logger=False, callbacks=[ProfilingCallback()])
    trainer.fit(Regressor(), batches())
    trainer.test(dataloaders=batches(), ckpt_path="best")
