"""Many ranks acting as one writer. A single process is a team of one."""
