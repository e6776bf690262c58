"""Hand `statelab run` to TPU VMs, GKE or Slurm."""
