from canter.motion import generated_walk


def towards_a_goal(step, rng):
    return {"clips": [generated_walk(rng.uniform(0.5, 1.2)).towards(*rng.uniform(-3, 3, 2))]}
