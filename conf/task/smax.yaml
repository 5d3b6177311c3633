_target_: marl.games.smax.Smax
