"""The parts of DistributedFusedAdam."""
