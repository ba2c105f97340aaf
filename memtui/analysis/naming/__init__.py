"""Names for what a file holds: sites, modules, steps, phases and categories."""
