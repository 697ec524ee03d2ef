"""One typed function for each command. The command line only parses their arguments and prints."""
