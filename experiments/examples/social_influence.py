"""Social influence as an intrinsic reward (Jaques et al. 2019), for the speaker of the default game.

    influence = KL(pi(action | message) || the mean of pi(action | other) over other messages that it might have sent)

python -m experiments.examples.social_influence
"""

import torch

import marl


class SocialInfluence(marl.Callback):
    """Pays the speaker for how much its message has changed what the listener does."""

    def __init__(self, weight: float = 0.1, counterfactuals: int = 8):
        self.weight, self.counterfactuals = weight, counterfactuals

    @torch.no_grad()
    def on_batch(self, training, batch):
        speaking, listening = batch[:, 0::2], batch[:, 1::2]  # The two take turns.
        messages = torch.distributions.Categorical(logits=training.actors["speaker"](speaking).log_probs())

        def policy_after(message):
            heard = listening.copy().set(("listener", "observation", "message"), message)
            return training.actors["listener"](heard).log_probs().exp()

        actual = policy_after(listening["listener", "observation", "message"])
        marginal = torch.stack([policy_after(messages.sample()) for _ in range(self.counterfactuals)]).mean(0)
        influence = (torch.xlogy(actual, actual) - torch.xlogy(actual, marginal.clamp_min(1e-6))).sum(-1)
        batch["next", "speaker", "reward"][:, 0::2] += self.weight * influence
        training.log(influence=influence.mean())


def main(**config):
    return marl.train("referential", "mappo", callbacks=[SocialInfluence()], **config)


if __name__ == "__main__":
    main()
