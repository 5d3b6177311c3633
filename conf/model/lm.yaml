_target_: marl.methods.lm.LanguageModel
