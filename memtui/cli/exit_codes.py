"""The exit statuses. They are public: never change what one means."""

DONE = 0
FAILED_CHECK = 1
BAD_INPUT = 2
"""Also a check that the file cannot answer."""
INTERRUPTED = 130
