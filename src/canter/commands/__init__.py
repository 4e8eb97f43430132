"""One module for each thing that a user can ask for: train, evaluate, record and so on."""
