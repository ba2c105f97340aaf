"""The shape and dtype of a block, where the file does not state them. `inference` is the way in.

A trace gives the inputs of each operator, and never its outputs or any tensor's address. So a
block's `makers`, the operators around its allocation, say what it can be, by the `rules` for their
outputs. Where they leave a choice, its `users` decide: the operators that run next, and those that
run just before its free.
"""
