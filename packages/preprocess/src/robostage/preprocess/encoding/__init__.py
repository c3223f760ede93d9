"""Step 2: from frames to VAE latents."""
