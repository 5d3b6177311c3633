_target_: marl.games.describe.Describe
