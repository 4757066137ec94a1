"""Stored interrogations: SQLite, replay and export."""
