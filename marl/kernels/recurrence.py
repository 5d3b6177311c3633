"""The recurrence of a GRU or an LSTM over a sequence, in torch's operations. Compiled code makes one kernel of it."""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function


def recur(
    inputs: Tensor,
    state: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    keep: Tensor | None = None,
    present: Tensor | None = None,
) -> Tensor:
    """Return the state after each step, `[member, outer, time, inner, state_size]`.

    A GRU's gates are its content, reset and update. An LSTM's are write, forget, content and read, and its state is its
    output and then its cell. The product with the state is computed in the dtype of `weight`.

    Args:
        inputs: what the input adds to each gate, `[member, outer, time, inner, gates * size]`.
        state: before the first step, `[member, outer, inner, state_size]`. None counts as zeros.
        weight, bias: what the state adds to each gate, `[member, size, gates * size]` and `[member, 1, gates * size]`.
        keep: a factor on the state before each step, `[member, outer, time, inner]`; 0 where an episode begins.
        present: likewise shaped, how far each step moves the state, from 0 (it is skipped) to 1.
    """
    tensors = [x for x in (inputs, state, weight, bias, keep, present) if x is not None]
    if has_torch_function(tensors):
        return handle_torch_function(recur, tensors, inputs, state, weight, bias, keep, present)
    size, states = weight.shape[1], []
    for t, given in enumerate(inputs.unbind(2)):
        if state is None:
            state = given.new_zeros(*given.shape[:-1], state_size(weight))
            recalled = bias.unsqueeze(1).expand_as(given)
        else:
            state = state if keep is None else state * keep[:, :, t, :, None]
            output = state[..., :size].flatten(1, 2).to(weight.dtype)
            recalled = (torch.bmm(output, weight) + bias).view_as(given)
        after = _gru(given, recalled, state) if state.shape[-1] == size else _lstm(given + recalled, state[..., size:])
        state = after if present is None else torch.lerp(state, after, present[:, :, t, :, None])
        states.append(state)
    return torch.stack(states, 2)


def state_size(weight: Tensor) -> int:
    """An LSTM has four gates, and a cell beside its output."""
    _, size, gates = weight.shape
    return 2 * size if gates == 4 * size else size


def _gru(given: Tensor, recalled: Tensor, state: Tensor) -> Tensor:
    (content, reset, update), (old_content, old_reset, old_update) = given.chunk(3, -1), recalled.chunk(3, -1)
    content = (content + (reset + old_reset).sigmoid() * old_content).tanh()
    return torch.lerp(content, state, (update + old_update).sigmoid())


def _lstm(gates: Tensor, cell: Tensor) -> Tensor:
    write, forget, content, read = gates.chunk(4, -1)
    cell = forget.sigmoid() * cell + write.sigmoid() * content.tanh()
    return torch.cat([read.sigmoid() * cell.tanh(), cell], -1)
