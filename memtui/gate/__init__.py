"""`memtui check` over files: reading each, pairing it with its baseline, and gathering results."""
