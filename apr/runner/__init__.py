"""Running a model a layer at a time, on a device. Nothing here knows of calibration."""
