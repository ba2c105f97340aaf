"""A model of the caching allocator. docs/allocator.md has its rules, and what confirms them.

`pools` and `heap` are the model, and `workload` is what it is fed. `replay` checks it against a
recording, and `trials` then tries other settings and capacities.
"""
