import subprocess
import sys

import pytest
import torch

from marl.specs.spaces import one_hot


@pytest.mark.slow
def test_importing_marl_adds_no_warnings_filter():
    script = (
        "import warnings, torchrl.modules, torchrl.objectives; before = list(warnings.filters); "
        "import marl.nets.policy; assert warnings.filters == before"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_one_hot_needs_no_slow_fallback_of_vmap(recwarn):
    assert torch.vmap(lambda x: one_hot(x, 2))(torch.tensor([1, 0])).tolist() == [[0, 1], [1, 0]] and not recwarn
