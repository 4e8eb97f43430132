"""Playing whole episodes without learning: scores, matches, videos and datasets."""
