"""The int8 and int4 weight formats: calibration, rounding and the packed file."""
