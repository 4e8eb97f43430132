# canter train examples/connect-four.yaml
env: {id: "pettingzoo:classic/connect_four-v3", count: 64}
steps: 1M
# The window holds the whole run. Its early snapshots reach positions that good play never does.
self_play: {window: 40, snapshot_every: 25k, team_every: 4096, latest_share: 0.2}
network: {vision: match3, hidden: [128], activation: relu, normalize: false}
learner: {rollout: 64, epochs: 4, entropy: 0.05, learning_rate: 1e-3}
rewards: {extrinsic: {gamma: 0.9}}
metrics: {every: 20k}
