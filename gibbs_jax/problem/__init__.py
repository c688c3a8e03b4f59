"""What is to be sampled: sites, the terms of their log density, and its plan."""
