_target_: marl.games.reference.Reference
