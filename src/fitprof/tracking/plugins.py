"""Lets the helper process, which has read no .pth file, import MLflow's plugins."""

import site
from importlib import metadata
from importlib.util import find_spec


def make_importable() -> None:
    """MLflow or a plugin may be installed for editing. Only its own .pth files then lead to it."""
    groups = metadata.entry_points()
    for group in (name for name in groups.groups if name.startswith("mlflow.")):
        for plugin in groups.select(group=group):
            if plugin.dist is not None and find_spec(plugin.module.partition(".")[0]) is None:
                for file in plugin.dist.files or ():
                    if file.suffix == ".pth":
                        site.addpackage(str(plugin.dist.locate_file("")), str(file), set())
