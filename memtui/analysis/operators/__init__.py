"""The operator table, and the times behind it."""
