"""Access to the machine: memory, cores, threads, processes, and JAX's configuration and cache."""
