"""The loop that asks suspects, and what it runs between answers."""
