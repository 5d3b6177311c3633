algo: {lr: 3e-3}
model: {embedding: 32}
