# lines.py gives the commands.
env: {id: "lines.py:Lines", kwargs: {x: 2, y: -2}}
steps: 10k
learner: {kind: softq}
rewards: {extrinsic: {gamma: 0.8, weight: 5}}
