_target_: marl.games.reconstruction.Reconstruction
