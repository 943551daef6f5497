"""Execution on cores, MPI ranks and GPUs."""
