"""Pages and pictures: a run's report, and explanations."""
