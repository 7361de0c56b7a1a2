"""The searches behind the engine's listings, a page at a time."""
