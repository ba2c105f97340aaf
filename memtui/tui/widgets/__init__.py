"""The parts that screens and panes are drawn with."""
