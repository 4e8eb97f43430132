# canter train examples/ppo-maze.yaml
env: {id: canter/Maze-v0, count: 64}
steps: 12M
network: {activation: relu, squash: true}
learner: {kind: ppo, rollout: 128, batch: 512, epochs: 4, schedule: constant, entropy: 0.01}
rewards: {extrinsic: {gamma: 0.995}}
curriculum: {kind: reverse, walk_steps: 100, spacing: 0.3}
evaluation: {every: 500k}
checkpoint: {every: 1M}
metrics: {every: 100k}
