# scripts/build voice
# A VITS-shaped model, released as Bert-VITS2's loader wants it: no posterior encoder, a fresh optimizer.
# It is also exported whole, and as two graphs.
default: false

source:
  path: examples/voice/G_8000.pth
  weights: model

model:
  _target_: examples.voice.Synthesizer
  _kwargs_: ${file:examples/voice/config.json,model}
call: infer
inputs:
  phonemes: {shape: [batch, length], dtype: int64, range: [0, 8]}
  speaker: {shape: [batch], dtype: int64, range: [0, 2]}
  noise_scale:
    value: ${file:examples/voice/config.json,infer.noise_scale}
dims: {batch: 1, length: 12, frames: 24}
outputs:
  audio: {at: 0}

graphs:
  encoder:
    call: enc_p
    inputs:
      phonemes: ${inputs.phonemes}
    outputs: [mean, log_deviation]
  decoder:
    call: dec
    inputs:
      latent: {shape: [batch, 16, frames]}
      voice: {shape: [batch, 16, 1]}
    outputs: [audio]

artifacts:
  release:
    format: torch
    file: G_8000_release.pth
    drop: ['enc_q.*']
    envelope:
      weights: model
      set: {iteration: 0, learning_rate: 0.0001}
      optimizer: {_target_: torch.optim.AdamW, lr: 0.0002, betas: [0.8, 0.99], eps: 1.0e-9}
  half:
    format: torch
    from: release
    file: G_8000_release_half.pth
    dtype: float16
    envelope: ${artifacts.release.envelope}
  whole:
    format: onnx
    graphs: []
    # onnxruntime would draw other noise than torch, and the two couldn't be compared.
    inputs:
      noise_scale: {value: 0.0}
  parts: {format: onnx}
