"""Records as text, HTML and CSV."""
