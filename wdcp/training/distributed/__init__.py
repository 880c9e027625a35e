"""Many ranks acting as one writer. A single process takes the same path, as a group of one."""
