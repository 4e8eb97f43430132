# canter train examples/ppo-maze.yaml
env: {id: canter/Maze-v0, count: 64}
steps: 20M
learner: {kind: ppo, rollout: 128, batch: 1024, epochs: 3, learning_rate: 1e-3}
rewards: {extrinsic: {gamma: 0.995}}
curriculum: {kind: reverse, walk_steps: 100, spacing: 0.3}
evaluation: {every: 500k}
checkpoint: {every: 1M}
metrics: {every: 100k}
