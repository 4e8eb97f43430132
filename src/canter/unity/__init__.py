"""The Unity ML-Agents protocol and file formats: players, messages, .demo files and models."""
