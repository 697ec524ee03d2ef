"""The parts that training methods share, in plain torch."""
