"""A Hydra app of your own, which composes marl's groups with their tuned defaults and trains in its output folder.

python experiments/examples/hydra_app.py -m algo=mappo,maddpg seed=0,1
"""

import logging

import hydra
from omegaconf import DictConfig, open_dict

import marl

log = logging.getLogger(__name__)


@hydra.main(config_path=".", config_name="hydra_app", version_base="1.3")
def main(config: DictConfig) -> float:
    with open_dict(config):
        episodes = config.pop("test_episodes")
    policy = marl.load(marl.train(config))
    talking, muted = (marl.evaluate(policy, episodes, intervene=way)["return"] for way in (None, "mute"))
    log.info("Messages add %.3f to the return.", talking - muted)
    return talking - muted


if __name__ == "__main__":
    main()
