"""The immutable, columnar profile that every format becomes, and the builders that make it."""
