"""The hypothesis tests, and the protocol that they implement."""
