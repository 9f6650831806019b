"""Models from Ultralytics, which is called as the user's own library."""
