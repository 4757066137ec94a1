"""Train text classifiers on a transformer: linear heads, fine-tuned and prompt-based ones."""
