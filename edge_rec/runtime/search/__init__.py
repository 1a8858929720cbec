"""From an engine and a catalogue to a top-K list: beam search, exact search and free text."""
