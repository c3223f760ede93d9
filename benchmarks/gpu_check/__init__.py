"""`make gpu-check`. `parts` lists what it measures, and `runner` runs each of those in a process of its own."""
