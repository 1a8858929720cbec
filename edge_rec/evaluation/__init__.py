"""The evaluation loop, its metrics, the baselines and run folders."""
