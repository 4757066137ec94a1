"""The significance level of a match, and the e-value that reaches it."""

ALPHA = 0.01


def get_critical_e_value(bases: int) -> float:
    """The odds that a match needs. Each base in the lineup is one more chance to err."""
    return bases / ALPHA
