"""One profile against another, against its fellow ranks, or against a limit."""
