"""Point-track labels."""
