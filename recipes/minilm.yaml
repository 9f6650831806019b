# scripts/build minilm
# Needs transformers, and downloads all-MiniLM-L6-v2 (91 MB) once.
default: false

source:
  path: hf://sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41/model.safetensors
  sha256: 53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db

model:
  _target_: transformers.AutoModel.from_config
  config:
    _target_: transformers.AutoConfig.from_pretrained
    pretrained_model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
    revision: 1110a243fdf4706b3f48f1d95db1a4f5529b4d41
# Older versions of transformers saved this buffer.
load: {allow_unexpected: [embeddings.position_ids]}

inputs:
  input_ids: {shape: [batch, sequence], dtype: int64, range: [1000, 30000]}
  attention_mask: {shape: [batch, sequence], dtype: int64}
  token_type_ids: {shape: [batch, sequence], dtype: int64}
dims: {batch: 2, sequence: [16, 47]}
outputs: [last_hidden_state]

artifacts:
  onnx: {format: onnx}
  half: {format: onnx, from: onnx, dtype: float16}
