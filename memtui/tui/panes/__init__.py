"""The panes below the curve, one to a module."""
