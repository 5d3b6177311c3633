"""Turns tensors, arrays, generators and containers into data that a checkpoint can hold without pickling, and back."""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

OTHER_GENERATOR = "a random generator cannot move to another kind of device"
_BIT_GENERATORS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, tuple, set, dict, OrderedDict, Counter)}


class Opaque(Exception):
    """A value is of a kind that cannot be saved."""


class NotRestored(Exception):
    """A state could not be put back as it was. The message says why."""


def encode(value: Any, device: torch.device) -> Any:
    """Everything but a primitive becomes `(kind, content)`, which `weights_only=True` can load."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Tensor):
        return "host tensor" if value.is_cpu and device.type != "cpu" else "tensor", value.detach().to("cpu", copy=True)
    if isinstance(value, TensorDictBase):
        return "tensordict", (encode(dict(value.items()), device), tuple(value.batch_size))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return "array" if isinstance(value, np.ndarray) else "scalar", torch.from_numpy(np.array(value))
    if value is torch.default_generator:
        return "global generator", None
    if isinstance(value, torch.Generator):
        return "torch generator", (value.device.type, value.get_state())
    if isinstance(value, np.random.Generator):
        return "numpy generator", encode(value.bit_generator.state, device)
    if type(value) in (dict, OrderedDict, Counter):
        return type(value).__name__, [(encode(key, device), encode(item, device)) for key, item in value.items()]
    if type(value) in (list, tuple, set):
        return type(value).__name__, [encode(item, device) for item in value]
    if type(value) is deque:
        return "deque", (encode(list(value), device), value.maxlen)
    if type(value) is defaultdict and value.default_factory in _CLASSES.values():
        return "defaultdict", (encode(dict(value), device), value.default_factory.__name__)  # type: ignore[union-attr]
    raise Opaque


def decode(stored: Any, device: torch.device) -> Any:
    if not isinstance(stored, tuple):
        return stored
    kind, content = stored
    match kind:
        case "tensor" | "host tensor":
            return content.to(device) if kind == "tensor" else content
        case "tensordict":
            return TensorDict(decode(content[0], device), batch_size=content[1])
        case "array" | "scalar":
            return content.numpy() if kind == "array" else content.numpy()[()]
        case "global generator":
            return torch.default_generator
        case "torch generator":
            if content[0] not in ("cpu", device.type):
                raise NotRestored(OTHER_GENERATOR)
            return torch.Generator("cpu" if content[0] == "cpu" else device).set_state(content[1])
        case "numpy generator":
            state = decode(content, device)
            generator = np.random.Generator(_BIT_GENERATORS[state["bit_generator"]]())
            generator.bit_generator.state = state
            return generator
        case "dict" | "OrderedDict" | "Counter":
            return _CLASSES[kind]({decode(key, device): decode(item, device) for key, item in content})
        case "deque":
            return deque(decode(content[0], device), content[1])
        case "defaultdict":
            return defaultdict(_CLASSES[content[1]], decode(content[0], device))
    return _CLASSES[kind](decode(item, device) for item in content)


def is_plain(value: Any) -> bool:
    """Whether `encode` takes it."""
    try:
        encode(value, torch.device("cpu"))
    except Opaque:
        return False
    return True
