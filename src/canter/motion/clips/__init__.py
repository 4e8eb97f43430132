"""Reading, retargeting and writing motion clips."""
