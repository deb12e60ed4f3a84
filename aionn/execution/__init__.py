"""Running a prepared model."""
