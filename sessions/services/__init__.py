"""The operations behind the commands, for every front end."""
