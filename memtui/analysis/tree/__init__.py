"""The stack tree: `skeleton` merges the stacks, and `values` weighs them."""
