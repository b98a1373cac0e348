"""Your own Hydra app: `python hydra_app.py profiler.wait=1`."""

import hydra
import lightning
from hydra.utils import instantiate
from unchanged_script import Regressor


@hydra.main(config_path=".", config_name="hydra_app", version_base="1.3")
def main(config):
    trainer = lightning.Trainer(
        max_epochs=1, logger=False, callbacks=[instantiate(config.profiler)]
    )
    trainer.fit(Regressor(config.width))


if __name__ == "__main__":
    main()
