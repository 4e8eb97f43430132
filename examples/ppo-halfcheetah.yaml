# canter train examples/ppo-halfcheetah.yaml        (needs the `mujoco` extra)
env: {id: HalfCheetah-v5, count: 32}
steps: 1e6
learner: {kind: ppo, rollout: 64, batch: 128, epochs: 10, learning_rate: 5e-4, gae_lambda: 0.92}
network: {log_std: -1}
# A gait needs no foresight, and a short horizon makes the advantages far less noisy.
rewards: {extrinsic: {gamma: 0.98}}
