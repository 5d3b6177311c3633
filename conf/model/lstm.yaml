_target_: marl.nets.models.LSTM
