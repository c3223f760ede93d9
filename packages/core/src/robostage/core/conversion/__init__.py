"""Writing any dataset that robostage reads as LeRobot v3.0."""
