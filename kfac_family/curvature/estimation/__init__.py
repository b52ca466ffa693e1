"""From batches to statistics: sources, schedules, and which parameters form which block."""
