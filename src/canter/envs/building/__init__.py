"""What `EnvFactory` needs to build an instance: finding the user's code, and copying its data."""
