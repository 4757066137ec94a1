"""The full-screen console."""

import os

# Textual reads this on import. A key waits for two ticks of it; nothing is drawn more often.
os.environ.setdefault("TEXTUAL_FPS", "240")
