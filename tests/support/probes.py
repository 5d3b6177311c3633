"""Small games whose best score is known, each of which needs one feature."""

from typing import Any

import torch
from torchrl.data import Binary, Bounded, Categorical, Unbounded

from marl import Agents, Game, Step


class Constant(Game):
    """Pays 1 at every step, whatever is done. Ends after one step, by the rules or by the clock."""

    terminates: bool = False
    action: Any = None
    n: int = 1
    max_steps: int | None = 1

    def specs(self):
        return {"agent": Agents(Unbounded(1), Categorical(3) if self.action is None else self.action, self.n)}

    def reset(self, rng):
        return {"one": torch.ones(len(rng), device=rng.device)}

    def step(self, state, actions, rng):
        return Step(state, state["one"], self.terminates)

    def observe(self, state):
        return {"agent": state["one"][:, None, None].expand(-1, self.n, 1)}


class Quiz(Game):
    """One step: a subclass shows a hidden answer among `n` in its own way, and the agent must name it."""

    n = 2

    def specs(self):
        return {"agent": Agents(self.observation(), Categorical(self.n))}

    def reset(self, rng):
        return {"answer": rng.integers(self.n, 1), "noise": rng.uniform(1, 8)}

    def step(self, state, actions, rng):
        return Step(state, (actions["agent"] == state["answer"]).float(), terminated=True)


class Masked(Quiz):
    """Only the mask tells which of five actions is the one legal answer."""

    n = 5

    def observation(self):
        return Unbounded(8)

    def observe(self, state):
        return {"agent": state["noise"]}

    def action_mask(self, state):
        return {"agent": state["answer"][..., None] == torch.arange(5, device=state["answer"].device)}


class Nested(Quiz):
    """The answer is the exclusive or of an integer and the sign of a number, at different depths of a dict."""

    def observation(self):
        return {"bit": Bounded(7, 8, (), dtype=torch.int64), "deep": {"sign": Unbounded(1)}}

    def observe(self, state):
        sign = state["noise"][..., :1] > 0.5
        return {"agent": {"bit": 7 + (state["answer"] ^ sign[..., 0]), "deep": {"sign": sign * 2.0 - 1}}}


class Picture(Quiz):
    """A row or a column is lit, anywhere in an image."""

    size: int = 8

    def observation(self):
        return Bounded(0, 255, (self.size, self.size, 3), dtype=torch.uint8)

    def observe(self, state):
        line = (state["noise"][..., :1] * self.size).long() == torch.arange(self.size)
        lit = torch.where(state["answer"][..., None, None] == 1, line[..., None, :], line[..., :, None])
        return {"agent": (lit[..., None].expand(-1, -1, -1, -1, 3) * 255).to(torch.uint8)}


class Crowd(Quiz):
    """The one marked entity carries the answer. A padded row, also marked, carries a random one."""

    def observation(self):
        return {"entities": Unbounded((4, 2)), "entities_mask": Binary(4, dtype=torch.bool)}

    def observe(self, state):
        order = state["noise"][..., :4].argsort(-1)
        value = torch.where(order == 0, state["answer"][..., None], state["noise"][..., 4:] > 0.5)
        return {"agent": {"entities": torch.stack([order < 2, value], -1) * 2.0 - 1, "entities_mask": order != 1}}


class FarFromZero(Quiz):
    """The answer is a tiny difference on a large number."""

    def observation(self):
        return Unbounded(1)

    def observe(self, state):
        return {"agent": 1000 + 0.02 * state["answer"][..., None]}


class Recall(Game):
    """A cue shows at the first step only, and must be named at the fourth."""

    def specs(self):
        return {"agent": Agents(Unbounded(2), Categorical(2))}

    def reset(self, rng):
        cue = rng.integers(2, 1)
        return {"cue": cue, "t": torch.zeros_like(cue)}

    def step(self, state, actions, rng):
        last = state["t"] == 3
        return Step({**state, "t": state["t"] + 1}, last & (actions["agent"] == state["cue"]), last[:, 0])

    def observe(self, state):
        return {"agent": torch.stack([(state["cue"] * 2.0 - 1) * (state["t"] == 0), state["t"] == 3], -1)}


class Hybrid(Game):
    """One boolean and two 3-vectors must all match what is seen. The best return is 1."""

    def specs(self):
        action = {
            "fire": Binary(1, dtype=torch.bool),
            "move": Bounded(-1.0, 1.0, (3,)),
            "turn": Bounded(0.0, 4.0, (3,)),
        }
        return {"agent": Agents(Unbounded(1), action)}

    def reset(self, rng):
        return {"sign": rng.integers(2, 1, 1) * 2.0 - 1}

    def step(self, state, actions, rng):
        own, sign = actions["agent"], state["sign"]
        miss = (own["move"] - sign / 2).square().mean(-1) + (own["turn"] - 2 + sign).square().mean(-1) / 4
        return Step(state, (own["fire"] == (sign > 0))[..., 0].float() - miss, terminated=True)

    def observe(self, state):
        return {"agent": state["sign"]}


class Roles(Game):
    """Two agents see the same thing and are paid for acting differently."""

    def specs(self):
        return {"agent": Agents(Unbounded(1), Categorical(2), n=2)}

    def reset(self, rng):
        return {"one": torch.ones(len(rng), 2, 1)}

    def step(self, state, actions, rng):
        return Step(state, actions["agent"][:, 0] != actions["agent"][:, 1], terminated=True)

    def observe(self, state):
        return {"agent": state["one"]}


class Relay(Game):
    """The speaker sees one of two answers and speaks; then the listener must name it."""

    turns = ("speaker", "listener")
    messages = ("speaker.action",)

    def specs(self):
        return {"speaker": Agents(Categorical(2), Categorical(8)), "listener": Agents(Categorical(8), Categorical(2))}

    def reset(self, rng):
        answer = rng.integers(2, 1)
        return {"answer": answer, "heard": torch.zeros_like(answer), "spoken": answer < 0}

    def step(self, state, actions, rng):
        heard = torch.where(state["spoken"], state["heard"], actions["speaker"])
        right = state["spoken"] & (actions["listener"] == state["answer"])
        return Step({**state, "heard": heard, "spoken": state["answer"] >= 0}, right, state["spoken"][:, 0])

    def observe(self, state):
        return {"speaker": state["answer"], "listener": state["heard"]}


class CashOut(Constant):
    """Waiting pays 1 and meets the time limit; cashing out pays 2 and ends the game.

    With a discount of 0.9 waiting is worth 10, but only to a learner that looks past the limit.
    """

    def specs(self):
        return {"agent": Agents(Unbounded(1), Categorical(2))}

    def step(self, state, actions, rng):
        cash = actions["agent"][:, 0] == 1
        return Step(state, 1.0 + cash, terminated=cash)


class Walk(Game):
    """Random steps and episodes of random length, so that partial resets are the rule."""

    max_steps: int | None = 5
    cooperative = True

    def specs(self):
        return {"agent": Agents(Unbounded(1), Categorical(3), n=2)}

    def reset(self, rng):
        return {"x": rng.normal(2)}

    def step(self, state, actions, rng):
        x = state["x"] + (actions["agent"] - 1) / 2 + rng.normal(2) / 4
        return Step({"x": x}, -x.abs(), terminated=x.abs().amax(1) > 1.5)

    def observe(self, state):
        return {"agent": state["x"][..., None]}
