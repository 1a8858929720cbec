"""The search for the file that loses least within the budgets."""
