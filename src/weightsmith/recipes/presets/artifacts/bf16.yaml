bf16: {format: torch, dtype: bfloat16}
