# The humanoid learns a walk that Canter generates. For your own: --set env.kwargs.clips=FILE
env: {id: canter/Mimic-v0, count: 128}
steps: 2M
learner: {kind: ppo, rollout: 32, batch: 512, epochs: 4, learning_rate: 3e-4, schedule: constant, max_grad_norm: 1}
network: {hidden: [128, 128], activation: relu, log_std: -1.2}
rewards: {extrinsic: {gamma: 0.95}}
evaluation: {every: 200k, episodes: 32}
metrics: {every: 20k}
