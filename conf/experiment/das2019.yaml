# @package _global_
# Das et al. 2019, the easy traffic junction: TarMAC with two rounds of messages.
defaults:
  - das2019_silent
  - override /model: tarmac

model: {rounds: 2}
