"""The result of a check, its diagnosis, and its text, JSON and HTML forms."""
