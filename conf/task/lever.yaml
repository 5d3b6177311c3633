_target_: marl.games.lever.Lever
