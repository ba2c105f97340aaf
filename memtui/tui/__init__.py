"""The Textual explorer. `app.Memtui` shows one `BaseScreen` at a time."""
