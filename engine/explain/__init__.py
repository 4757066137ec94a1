"""One file for each explainer, and what they work on."""
