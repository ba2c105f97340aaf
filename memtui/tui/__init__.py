"""The Textual explorer. `app.Memtui` shows one `Page` at a time."""
