"""The adapter for torchrec: its collections, its plans, and a user's own DistributedModelParallel."""
