"""Warning of what a resume will not bring back, and of what it has overridden."""
