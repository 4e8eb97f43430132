# One lap of g-track-1. `torcs` must be a build with the SCR patch.
env:
  id: canter/Torcs-v0
  count: 4
  kwargs: {executable: torcs, track: road/g-track-1, laps: 1}
steps: 200k
learner: {kind: trpo, rollout: 512, target_kl: 0.02}
network: {log_std: -0.7}
evaluation: {every: 20k, episodes: 4}
