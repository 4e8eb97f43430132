# One lap of g-track-1. `torcs` must be a build with the SCR patch.
env:
  id: canter/Torcs-v0
  kwargs: {executable: torcs, track: road/g-track-1, laps: 1}
steps: 200k
learner: {kind: trpo}
