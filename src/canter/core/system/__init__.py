"""What Canter asks of the machine: memory, cores, threads, processes, JAX and its cache."""
