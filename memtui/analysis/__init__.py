"""Pure functions from a profile and a selection to results. One module per question."""
