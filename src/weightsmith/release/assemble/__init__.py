"""Making a release from artifacts that are up to date."""
