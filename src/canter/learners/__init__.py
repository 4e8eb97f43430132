"""The learners: one update rule in each file, and the parts that several of them share."""
