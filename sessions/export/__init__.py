"""Sessions, studies and attributions as JSON, CSV and HTML."""
