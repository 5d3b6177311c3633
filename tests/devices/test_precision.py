"""fp32 means fp32 in convolutions too."""

import pytest
import torch
from torch import nn

import marl
from marl.runtime.precision import products_in
from tests.support.devices import SMALL, Snapshots

cudnn = torch.backends.cudnn


def flags():
    return cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.deterministic, cudnn.benchmark


def test_training_and_evaluation_convolve_exactly_and_leave_the_flags_as_they_were(brief, monkeypatch):
    seen, convolve = [], nn.functional.conv2d

    def spy(images, *args, **kwargs):
        seen.append((flags(), cudnn.allow_tf32))
        result = convolve(images, *args, **kwargs)
        if result.requires_grad:
            result.register_hook(lambda _: seen.append((flags(), cudnn.allow_tf32)))
        return result

    monkeypatch.setattr(cudnn, "benchmark", True)
    monkeypatch.setattr("marl.nets.encoders.ImageEncoder.forward", spying(monkeypatch, spy))
    before = flags(), cudnn.allow_tf32
    policy = marl.load(brief(Snapshots(), precision="fp32", **SMALL))
    trained = len(seen)
    marl.evaluate(policy)
    assert len(seen) > trained > 0 and set(seen) == {(("ieee", "ieee", True, False), False)}
    assert (flags(), cudnn.allow_tf32) == before == (("tf32", "tf32", False, True), True)


def spying(monkeypatch, spy):
    """Not on the one example that sizes a new network, which is on the CPU."""
    forward = marl.nets.encoders.ImageEncoder.forward

    def watched(*args):
        with monkeypatch.context() as patch:
            patch.setattr(nn.functional, "conv2d", spy)
            return forward(*args)

    return watched


def test_flags_set_for_convolutions_alone_come_back_after_an_error():
    with products_in("fp32"):  # Which also undoes this test's changes.
        cudnn.rnn.fp32_precision = "tf32"
        with pytest.raises(ZeroDivisionError), products_in("fp32"):
            raise ZeroDivisionError
        assert flags()[:2] == ("ieee", "tf32")


@pytest.mark.cuda
def test_a_convolution_on_the_gpu_keeps_the_bits_that_tf32_drops():
    images, weights = torch.full((32, 64, 16, 16), 1 + 2**-12, device="cuda"), torch.ones(64, 64, 3, 3, device="cuda")
    with products_in("fp32"):
        sums = nn.functional.conv2d(images, weights)
    torch.testing.assert_close(sums, torch.full_like(sums, 576 * (1 + 2**-12)), rtol=3e-5, atol=0)
