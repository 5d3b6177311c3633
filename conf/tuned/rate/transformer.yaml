# The rates that suit MLPs make a Transformer settle on one action.
algo: {lr: 1e-3}
