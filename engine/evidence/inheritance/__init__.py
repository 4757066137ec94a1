"""Evidence from the base's own quirks, read in whatever nonsense the suspect writes."""
