"""What it costs to watch a job, and how well it finds and mends a fault."""
