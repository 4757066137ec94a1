"""The colours of verdicts and of bases, which are the same on every screen."""

# It means a match, and nothing else. Like the others, it reads on dark and on light.
MATCH_COLOUR = "#e0408f"
SERIES_COLOURS = ("#3296dc", "#d98214", "#14a078", "#8c78e6", "#a89614", "#2aa7b8", "#909090")
VERDICT_STYLES = {"match": f"bold {MATCH_COLOUR}", "none": "bold", "inconclusive": ""}


def get_series_colour(place: int) -> str:
    """For the base, or other line, at this place in its order."""
    return SERIES_COLOURS[place % len(SERIES_COLOURS)]
