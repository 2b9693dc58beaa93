"""What a run reports: metrics, progress, status, its log and the record of each attempt."""
