"""LightningCLI, from YAML and the command line:

python lightning_cli.py fit -c lightning_cli.yaml --trainer.callbacks.active=5
"""

from lightning.pytorch.cli import LightningCLI
from unchanged_script import Regressor

if __name__ == "__main__":
    LightningCLI(Regressor, save_config_callback=None)
