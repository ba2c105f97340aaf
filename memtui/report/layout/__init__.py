"""Styled lines, grids, charts and tree rows. Text reports and the explorer share them."""
