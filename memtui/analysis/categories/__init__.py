"""What memory is for. `blocks` applies the rules, and each other module holds a few."""
