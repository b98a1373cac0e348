"""Whose code a path is."""

import pytest

from fitprof.analysis.files import is_framework


@pytest.mark.parametrize(
    "path",
    [
        "/env/lib/python3.12/site-packages/torch/nn/modules/linear.py",
        "C:\\env\\Lib\\site-packages\\lightning\\pytorch\\loops\\fit_loop.py",
        "/data/users/me/pytorch/torch/optim/adam.py",
        "torch/autograd/graph.py",
        "/usr/lib/python3.11/threading.py",
        "<frozen runpy>",
    ],
)
def test_torch_a_loop_and_python_itself_are_frameworks(path):
    assert is_framework(path)


@pytest.mark.parametrize(
    "path",
    [
        "train.py",
        "/home/me/pytorch-examples/mnist/main.py",
        "/home/me/project/torch/model.py",
        "/env/lib/python3.12/site-packages/timm/models/resnet.py",
        "<ipython-input-3-1a2b>",
    ],
)
def test_the_users_code_and_a_library_of_models_are_not(path):
    assert not is_framework(path)
