"""Array maths on segments: drawing pairs of them, scoring them by rewards, and choosing which pairs to keep."""
