"""Indexing by a mask is traced with fixed shapes, or refused with the line at fault."""

import pytest
import torch

from marl.compile.errors import NotCompiled
from marl.compile.tracing import trace
from tests.compile.random_programs import assign

CPU = torch.device("cpu")
ROWS = torch.arange(5)


def raised(x, index):
    x[index] += 1
    return x


def gradient(x, _, mask, __):
    x = x.requires_grad_()
    return torch.autograd.grad(x[x > 0].log().sum() + x[mask].sum(), x)[0]


def through_another_name(x, _, mask, __):
    rows = same = x[mask]
    rows += 1
    return same.sum()


COMPILED = {
    "add to a selection": lambda x, y, mask, i: raised(x, x > 0),
    "copy by an equal mask": lambda x, y, mask, i: assign(x, x > 0, y[x > 0] * 2),
    "copy rows": lambda x, y, mask, i: assign(x, mask, y[mask]),
    "one row for all": lambda x, y, mask, i: assign(x, mask, y[0]),
    "a mask beside a number": lambda x, y, mask, i: assign(x, (mask, 1), 7),
    "a mask of columns": lambda x, y, mask, i: raised(x, (slice(None), mask[:4])),
    "selected indices": lambda x, y, mask, i: assign(x, (ROWS[mask], i[mask]), 0),
    "a mask beside selected indices": lambda x, y, mask, i: raised(x, (mask, i[mask])),
    "indices from where": lambda x, y, mask, i: assign(x, torch.where(x > 0), y[torch.where(x > 0)]),
    "a column of a selection": lambda x, y, mask, i: assign(x, (mask, 0), y[mask][:, 2] + y[mask].sum(1)),
    "a lookup of the selected": lambda x, y, mask, i: assign(x, mask, y[i[mask]]),
    "a division by the selected": lambda x, y, mask, i: assign(i, i != 0, 12 // i[i != 0]),
    "reductions": lambda x, y, mask, i: x[mask].sum() + x[x > 0].mean() + y[mask].sum(0) + (x[mask] > 1).any(),
    "torch.div": lambda x, y, mask, i: assign(i, i != 0, torch.div(i[i != 0] * 7, i[i != 0], rounding_mode="floor")),
    "another name of a selection": through_another_name,
    "a gradient": gradient,
}
REFUSED = {
    "the count": lambda x, y, mask, i: x * len(x[mask]),
    "the shape": lambda x, y, mask, i: x * x[mask].shape[0],
    "the first selected": lambda x, y, mask, i: x[mask][0],
    "another mask": lambda x, y, mask, i: assign(x, mask, y[mask.flip(0)]),
    "a mask that was changed since": lambda x, y, mask, i: assign(x, mask, [y[mask], mask.logical_not_()][0]),
    "a running sum": lambda x, y, mask, i: assign(x, mask, y[mask].cumsum(0)),
    "one value for each selected": lambda x, y, mask, i: assign(x, mask, y[:2]),
    "distinct values": lambda x, y, mask, i: x.unique(),
    "a selection as a result": lambda x, y, mask, i: x[mask],
}


def inputs(seed):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.rand(5, generator=generator) < [0.5, 0, 1][seed % 3]
    # Where the mask is false, the index is out of range.
    index = torch.randint(4, (5,), generator=generator).where(mask, 99)
    return [*torch.randn(2, 5, 4, generator=generator).clone().unbind(), mask, index]


@pytest.mark.parametrize("name", COMPILED)
def test_it_gives_the_eager_result_for_any_mask(name):
    traced = trace(lambda *xs: [COMPILED[name](*xs)], [x.clone() for x in inputs(0)], CPU)
    for seed in range(6):
        torch.testing.assert_close(traced(*inputs(seed))[0], COMPILED[name](*(x.clone() for x in inputs(seed))))


@pytest.mark.parametrize("name", REFUSED)
def test_what_depends_on_the_count_is_refused_with_the_line_and_a_form_to_use(name):
    with pytest.raises(NotCompiled, match=r"\((test_selections|random_programs).py, line \d+: .*torch.where"):
        trace(lambda *xs: [REFUSED[name](*xs)], [x.clone() for x in inputs(0)], CPU)
