"""From a folder to a catalogue: discovery, pairing, masks, classes, splits and checks."""
