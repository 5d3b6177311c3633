_target_: marl.games.referential.Referential
