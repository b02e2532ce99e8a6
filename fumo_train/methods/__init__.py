"""What can be trained. Each file or folder here may declare methods, and is found by itself."""
