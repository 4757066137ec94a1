"""The console's worker process, and the messages between them."""
