"""What the operator gives: settings, presets, queries, transcripts and permissions."""
