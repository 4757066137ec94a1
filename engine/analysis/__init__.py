"""The state that events fold into, and what is read from it without a model."""
