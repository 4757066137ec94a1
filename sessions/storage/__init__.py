"""The SQLite database, its migrations and session files."""
