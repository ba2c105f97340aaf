"""Work in other processes, for speed or for safety."""
