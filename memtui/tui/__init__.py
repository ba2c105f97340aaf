"""The Textual explorer. `launch` is the way in."""
