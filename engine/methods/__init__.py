"""One file for each passive method."""
