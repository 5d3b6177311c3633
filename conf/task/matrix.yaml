_target_: marl.games.matrix.Matrix
