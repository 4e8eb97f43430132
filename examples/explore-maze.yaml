# canter train examples/explore-maze.yaml
env: {id: canter/Maze-v0, kwargs: {layout: u}, count: 64, action_repeat: 4}
steps: 1.5M
network: {activation: relu, squash: true}
learner: {rollout: 128, batch: 512, epochs: 4, schedule: constant, entropy: 0.02}
rewards:
  extrinsic: {gamma: 0.97, past_time_limits: false}
  rnd: {gamma: 0.97, weight: 0.3}
metrics: {every: 50k}
