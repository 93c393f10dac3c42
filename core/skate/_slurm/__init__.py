"""A cluster that lasts for one program, on the hosts of a Slurm allocation."""
