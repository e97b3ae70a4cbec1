"""Training: update rules, rate policies, the loop, its log and its snapshots."""
