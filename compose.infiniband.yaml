# For training across nodes on InfiniBand or RoCE: docker compose -f compose.yaml -f compose.infiniband.yaml run ...
services:
  train:
    network_mode: host
    devices: [/dev/infiniband:/dev/infiniband]
    ulimits:
      memlock: -1 # NCCL pins its buffers
