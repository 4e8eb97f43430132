"""What one call of SB3's `predict` costs, given an environment and a thread count."""

import json
import sys
import timeit

import gymnasium
import torch
from stable_baselines3 import PPO

torch.set_num_threads(int(sys.argv[2]))
env = gymnasium.make(sys.argv[1])
model, (seen, _) = PPO("MlpPolicy", env, device="cpu"), env.reset(seed=0)
seconds = min(timeit.repeat(lambda: model.predict(seen, deterministic=True), number=1000, repeat=3))
print(json.dumps({"microseconds": 1000 * seconds}))
