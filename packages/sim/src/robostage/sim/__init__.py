"""Record scripted demonstrations in the simulator."""
