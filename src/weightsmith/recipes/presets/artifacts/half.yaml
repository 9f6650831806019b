half: {format: torch, dtype: float16}
