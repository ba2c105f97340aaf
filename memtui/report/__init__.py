"""Results as text, JSON, CSV, Markdown and plots. The explorer draws with the same layouts."""
