"""Train, evaluate and serve PI0.5 at a commanded speed."""
