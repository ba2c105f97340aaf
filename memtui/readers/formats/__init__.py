"""A package for each producer. `registry` lists their readers."""
