# canter train examples/poca-sacrifice.yaml
env:
  id: sacrifice.py:Sacrifice
  agents: {"*": {group: pair}}
steps: 60k
learner: {kind: poca}
