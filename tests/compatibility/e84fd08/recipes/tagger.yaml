source: {path: tagger}
kind: tagger
artifacts:
  half: {format: native, dtype: float16}
  ort: {format: ort}
  script: {format: torchscript}
  safe: {format: safetensors}
  packed: {format: command, from: safe, file: packed.bin, run: [sh, pack.sh, '{input}', '{output}'], deps: [labels.txt]}
