"""What may be around a profile: `packing` undoes compression, and an `archive` is a folder."""
