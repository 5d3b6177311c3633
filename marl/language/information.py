"""Metrics made of counts. Entropies are plug-in estimates in bits, so compare them with a permutation baseline."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from marl.errors import UserError
from marl.language.arrays import Array, Messages, Symbol, Undefined, as_array, categories, paired, row_ids

CONSTANT = "every message is the same"


def entropy(messages: Any, eos: Symbol | None = None) -> float:
    """The entropy of whole messages."""
    return _entropy(Messages.read(messages, eos).ids)


def mutual_information(meanings: Any, messages: Any, eos: Symbol | None = None) -> float:
    """Between whole meanings and whole messages. Pass one column of `meanings` for one attribute."""
    values, said = paired(meanings, messages, eos)
    return _information(row_ids(categories(values)), said.ids)


def speaker_consistency(actions: Any, messages: Any, eos: Symbol | None = None) -> float:
    """The mutual information between a speaker's messages and its own actions, as in Lowe et al. 2019.

    It can be high although nobody listens.
    """
    values, said = paired(actions, messages, eos, "actions")
    return _information(row_ids(categories(values, "actions")), said.ids)


def posdis(meanings: Any, messages: Any, eos: Symbol | None = None) -> float:
    """Positional disentanglement, from 0 to 1: how far each position tells of one attribute only.

    The mean, over positions that vary, of the gap between the two largest mutual informations with an
    attribute, divided by the position's entropy. A position past the end of a message reads as EOS.
    """
    values, said = paired(meanings, messages, eos)
    positions = np.where(said.codes < 0, said.eos, said.codes) + 1
    return _disentanglement(categories(values), positions.T, CONSTANT)


def bosdis(meanings: Any, messages: Any, eos: Symbol | None = None) -> float:
    """Bag-of-symbols disentanglement: `posdis` over how often each symbol but EOS occurs in a message."""
    values, said = paired(meanings, messages, eos)
    counts = ((said.codes == symbol).sum(1) for symbol in said.vocabulary)
    return _disentanglement(categories(values), counts, "every message holds the same symbols")


def context_independence(meanings: Any, messages: Any, eos: Symbol | None = None) -> float:
    """From 0 to 1: how far each attribute value has a symbol of its own, whatever else is meant.

    The mean over values c of p(c | s) p(s | c), where s is the symbol with the largest p(c | s). Probabilities
    are shares of the rows whose message contains s. EOS, and attributes that never vary, are left out.
    """
    values, said = paired(meanings, messages, eos)
    attributes = [column for column in categories(values).T if column.any()]
    if not attributes:
        return Undefined("every meaning is the same")
    if not said.ids.any() or not len(said.vocabulary):
        return Undefined(CONSTANT)
    totals = np.concatenate([np.bincount(column) for column in attributes])
    best, score = np.zeros(len(totals)), np.zeros(len(totals))
    for symbol in said.vocabulary:
        holds = (said.codes == symbol).any(1)
        together = np.concatenate([np.bincount(column, holds) for column in attributes])
        precision = together / holds.sum()
        product = precision * together / totals
        # Ties go to the higher score, so that it does not matter what the symbols are called.
        better = (precision > best) | ((precision == best) & (product > score))
        best, score = np.where(better, precision, best), np.where(better, product, score)
    return float(score.mean())


def causal_influence(responses: Any, weights: Any = None) -> float:
    """The mean over states of the mutual information between a message forced on a listener and its action.

    Args:
        responses: the listener's action for each message in each state, as integers `[state, message]`, or
            its probabilities, `[state, message, action]`.
        weights: how often each message is sent, `[message]` or `[state, message]`. By default, equally often.
    """
    given = as_array(responses, "responses")
    if given.dtype.kind == "U" or not (given.ndim == 3 or (given.ndim == 2 and given.dtype.kind != "f")):
        raise UserError(
            "responses must be integer actions [state, message] or probabilities [state, message, action], got "
            f"{given.dtype} {list(given.shape)}. For the probabilities of one state, pass [responses]."
        )
    share = np.ones(given.shape[1]) if weights is None else as_array(weights, "weights").astype(float)
    if share.shape not in (given.shape[1:2], given.shape[:2]) or share.min() < 0 or share.sum(-1).min() <= 0:
        raise UserError(
            f"weights must have shape {list(given.shape[1:2])} or {list(given.shape[:2])}, with none negative and "
            f"some positive in each state; got shape {list(share.shape)}, from {share.min():g} to {share.max():g}."
        )
    share = np.broadcast_to(share / share.sum(-1, keepdims=True), given.shape[:2])
    if given.ndim == 2:
        # A certain action has no entropy given the message, which leaves its entropy over messages.
        states, actions = np.indices(given.shape)[0], np.unique(given, return_inverse=True)[1]
        outcomes = row_ids(np.stack([states.ravel(), actions.ravel()], 1))
        bits = _bits(np.bincount(outcomes, share.ravel())) / len(given)
    else:
        if given.min() < 0 or not np.allclose(given.sum(-1), 1, atol=1e-3):
            raise UserError("responses must be probabilities that sum to 1 over actions. Apply softmax to logits.")
        given = given / given.sum(-1, keepdims=True)
        bits = (_bits((share[..., None] * given).sum(1)) - (share * _bits(given)).sum(1)).mean()
    return _tidy(bits)


def _disentanglement(attributes: Array, parts: Iterable[Array], constant: str) -> float:
    varying = [(column, _entropy(column)) for column in attributes.T if column.any()]
    if len(varying) < 2:
        return Undefined(f"it needs two attributes that vary, and the meanings have {len(varying)}")
    gaps = []
    for part in parts:
        if own := _entropy(part):
            *_, second, first = sorted(own + bits - _joint_entropy(part, column) for column, bits in varying)
            gaps.append((first - second) / own)
    return _tidy(np.mean(gaps)) if gaps else Undefined(constant)


def _information(first: Array, second: Array) -> float:
    return _tidy(_entropy(first) + _entropy(second) - _joint_entropy(first, second))


def _joint_entropy(first: Array, second: Array) -> float:
    return _entropy(first * (second.max() + 1) + second)


def _entropy(codes: Array) -> float:
    counts = np.bincount(codes) if codes.max() < 8 * len(codes) else np.unique(codes, return_counts=True)[1]
    return _tidy(_bits(counts[counts > 0] / len(codes)))


def _bits(probabilities: Array) -> Any:
    return -(probabilities * np.log2(np.where(probabilities > 0, probabilities, 1))).sum(-1)


def _tidy(bits: Any) -> float:
    """Without the rounding error that would make an exact 0 slightly negative or positive."""
    return float(bits) if bits > 1e-12 else 0.0
