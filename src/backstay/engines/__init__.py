"""What each engine says about itself, and how to ask it."""
