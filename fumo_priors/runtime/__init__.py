"""What every job needs of its machine: files, progress, threads, devices and weights."""
