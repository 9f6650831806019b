"""`weightsmith bench` and `weightsmith tune`. Nothing that is measured here enters a manifest or a key."""
