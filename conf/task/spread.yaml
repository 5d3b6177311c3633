_target_: marl.games.spread.Spread
