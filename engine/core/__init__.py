"""What every layer uses: events, errors, registries and the home folder."""
