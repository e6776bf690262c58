"""The one trainer: its step, compilation and loop, and the devices and processes under it."""
