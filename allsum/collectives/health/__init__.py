"""One failure policy for every transport: no wait is silent, and every error names the job's ranks at fault."""
