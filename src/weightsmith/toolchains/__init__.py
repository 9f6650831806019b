"""Running a runtime's own tools."""
