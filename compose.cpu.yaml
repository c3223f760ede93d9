# For a machine without a GPU: docker compose -f compose.yaml -f compose.cpu.yaml run --rm train
services:
  preprocess:
    deploy: !reset null
  train:
    deploy: !reset null
  pbrl:
    deploy: !reset null
