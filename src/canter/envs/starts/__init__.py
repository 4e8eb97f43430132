"""How a curriculum decides where each episode starts: from a state, or with parameters."""
