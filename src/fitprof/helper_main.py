"""The script that each helper process begins with: `python -S helper_main.py MODULE ARGUMENT...`.

It takes its path from `helpers.py`, tells the helper's process id on its standard error, and
calls the module's `main`.
"""

import sys


def _run(module: str, *arguments: str) -> None:
    del sys.path[0]  # this folder, whose profile.py is not Python's
    import os

    sys.path += filter(None, os.environ.pop("FITPROF_HELPER_PATH").split(os.pathsep))
    if not hasattr(os, "fork"):
        os.write(2, b"%d\n" % os.getpid())
    elif pid := os.fork():  # its parent's ending hides it from the training's `os.wait`
        os.write(2, b"%d\n" % pid)
        os._exit(0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    from importlib import import_module, util

    # This very fitprof, wherever it lies and whatever lies beside it.
    package = util.spec_from_file_location("fitprof", f"{os.path.dirname(__file__)}/__init__.py")
    assert package is not None and package.loader is not None
    sys.modules["fitprof"] = util.module_from_spec(package)
    package.loader.exec_module(sys.modules["fitprof"])
    import_module(module).main(*arguments)


if __name__ == "__main__":
    _run(*sys.argv[1:])
