"""The local page on which a person watches episodes and marks them."""
