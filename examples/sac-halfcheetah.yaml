# canter train examples/sac-halfcheetah.yaml        (needs the `mujoco` extra)
env: {id: HalfCheetah-v5, count: 8}
steps: 400k
learner:
  kind: sac
  learning_rate: 1e-3
  warmup: 5000
  # An update costs as much as forty steps of the simulator, so there are few of them.
  updates_per_step: 0.25
  policy_delay: 2
  tau: 0.01
network: {hidden: [128, 128]}
replay: {size: 500k}
