"""Local and remote models behind one protocol."""
