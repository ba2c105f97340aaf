"""Pure functions from a profile and a selection to results. Its packages are layers."""
