"""The ladder's first rung: which tokenizer a suspect has. It never shows descent."""
