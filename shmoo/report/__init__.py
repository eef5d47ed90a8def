"""One self-contained HTML page about a results database."""
