"""What the command line prints: help, results and the next step."""
