"""Worker processes that step environments, for Gymnasium and PettingZoo alike."""
