"""Lists in text: finding their entries, and matching titles to the catalogue."""
