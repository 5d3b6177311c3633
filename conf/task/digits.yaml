_target_: marl.games.digits.Digits
