"""Tools that show what the device did."""
