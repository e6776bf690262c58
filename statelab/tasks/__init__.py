"""Tasks: each samples batches on the device, and owns its loss, scores and chance level."""
