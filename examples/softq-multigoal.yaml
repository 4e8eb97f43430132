# canter train examples/softq-multigoal.yaml, then `canter eval --sample`
env: {id: canter/MultiGoal-v0}
steps: 30k
learner: {kind: softq, schedule: linear}
rewards: {extrinsic: {weight: 0.1}}
