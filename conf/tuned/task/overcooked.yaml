# For every algorithm.
schedules:
  task:
    shaping_left: {frames: [0, 2_500_000], values: [1, 0]}
eval: {every: 250_000, episodes: 100}
