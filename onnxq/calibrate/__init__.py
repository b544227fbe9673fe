"""Running the float model on the calibration samples, for the statistics that later stages read."""
