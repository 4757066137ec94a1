"""Statistical routines on arrays. They know nothing of models, cases or events."""
