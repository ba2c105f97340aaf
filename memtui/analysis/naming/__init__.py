"""Names for what a file holds: sites, modules, steps and phases."""
