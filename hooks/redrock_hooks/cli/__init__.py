"""The commands `rrdesi` and `rrdesi_mpi`."""
