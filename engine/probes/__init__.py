"""Identify a suspect from its responses to fixed prompts."""
