"""PI0.5 at any size: the published model, and the tiny stand-in."""
