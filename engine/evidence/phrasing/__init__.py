"""Evidence from logs: the phrases that a suspect shares with one recorded base alone."""
