"""The user's own code that the run `own_code` names."""

import torch
from torch import nn
from torchrl.data import Categorical

import marl


class Chase(marl.Game):
    max_steps = 3

    def specs(self):
        return {name: marl.Agents(Categorical(3), Categorical(3)) for name in ("guard", "thief")}

    def reset(self, rng):
        return {"guard": rng.integers(3, 1), "thief": rng.integers(3, 1)}

    def step(self, state, actions, rng):
        caught = (actions["guard"] == actions["thief"]).float()
        return marl.Step(dict(actions), {"guard": caught, "thief": -caught})

    def observe(self, state):
        return {"guard": state["thief"], "thief": state["guard"]}


class Walker(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.embed, self.rnn, self.logits = nn.Embedding(3, 4), nn.GRUCell(4, 4), nn.Linear(4, action.n)

    def forward(self, observation, memory):
        memory = self.rnn(self.embed(observation), memory)
        return self.logits(memory), memory


class Counting(marl.Callback):
    def __init__(self):
        self.batches, self.rewards = 0, torch.zeros(())

    def on_batch(self, training, batch):
        self.batches += 1
        self.rewards += batch["next", "guard", "reward"].sum()
        training.log(batches=self.batches, rewards=self.rewards)


class Confidence(marl.AuxiliaryLoss):
    def loss(self, batch, actors):
        return actors["thief"](batch).entropy.mean()
