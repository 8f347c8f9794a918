"""What each instruction means, a family to a file."""
