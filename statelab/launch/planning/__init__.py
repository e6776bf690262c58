"""A typed request, checked and expanded into cells."""
