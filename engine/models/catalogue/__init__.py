"""The known open models, and the user's additions."""
