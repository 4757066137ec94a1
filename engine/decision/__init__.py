"""The rule that turns findings into a verdict."""
