"""The PTX front end: text to a syntax tree, and that to the engine's program form."""
