"""The cache of large profiles: `store` decides what to keep, and `entry` is the file format."""
