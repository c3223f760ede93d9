# `docker compose run --rm train` does what `make train` does, with the same variables, and any command may follow the
# service's name. Without a GPU, add `-f compose.yaml -f compose.cpu.yaml`. See docs/containers.md.
name: robostage

x-build: &build
  context: .
  dockerfile: docker/Dockerfile
  args:
    BASE_IMAGE: ${BASE_IMAGE:-docker.io/library/debian:trixie-slim}
    TORCH_BACKEND: ${TORCH_BACKEND:-default}
  secrets: [ca_bundle]

x-stage: &stage
  init: true
  user: ${HOST_UID:-1000}:${HOST_GID:-1000}
  shm_size: ${SHM_SIZE:-16g}
  stop_grace_period: 15m # a full-size checkpoint is about 52 GB
  security_opt: [label=disable]
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

# A name with no value passes through from the host when it is set there. Compose has no wildcards, so pass any
# other with `run -e NAME`.
x-environment: &environment
  OUT: /outputs
  ARGS:
  NUM_GPUS:
  CUDA_VISIBLE_DEVICES:
  HF_TOKEN:
  HF_ENDPOINT:
  HF_HUB_OFFLINE:
  CUDA_DEVICE_ORDER:
  CUDA_LAUNCH_BLOCKING:
  OMP_NUM_THREADS:
  MUJOCO_GL:
  MUJOCO_EGL_DEVICE_ID:
  ROBOSTAGE_SAVE_SECONDS:
  ROBOSTAGE_LAUNCH_ID:
  ROBOSTAGE_TRACEBACK:
  NCCL_DEBUG:
  NCCL_DEBUG_SUBSYS:
  NCCL_SOCKET_IFNAME:
  NCCL_NET:
  NCCL_NET_GDR_LEVEL:
  NCCL_P2P_DISABLE:
  NCCL_P2P_LEVEL:
  NCCL_SHM_DISABLE:
  NCCL_NVLS_ENABLE:
  NCCL_CUMEM_ENABLE:
  NCCL_IB_DISABLE:
  NCCL_IB_HCA:
  NCCL_IB_GID_INDEX:
  NCCL_IB_TC:
  NCCL_IB_TIMEOUT:
  GLOO_SOCKET_IFNAME:
  TORCH_LOGS:
  TORCH_COMPILE_DISABLE:
  TORCH_DISTRIBUTED_DEBUG:
  TORCH_NCCL_ASYNC_ERROR_HANDLING:
  TORCH_NCCL_BLOCKING_WAIT:
  TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC:
  PYTORCH_CUDA_ALLOC_CONF:
  PYTORCH_ALLOC_CONF:

x-cache: &cache cache:/home/robostage/.cache
x-outputs: &outputs { type: bind, source: "${OUT:-./outputs}", target: /outputs, bind: { create_host_path: false } }
# An input keeps its own name under /inputs, since ids and output folders are named after it. One that is not given
# mounts ./docker, which nothing reads.
x-input: &input { type: bind, read_only: true, bind: { create_host_path: false } }

services:
  preprocess:
    <<: *stage
    image: robostage-preprocess
    build: { <<: *build, target: preprocess }
    command: [make, preprocess]
    environment:
      <<: *environment
      RLDS_DIR: ${RLDS_DIR:+/inputs/data/${RLDS_DIR}}
      SVD_PATH: ${SVD_PATH:+/inputs/svd}
    volumes:
      - *cache
      - *outputs
      - { <<: *input, source: "${RLDS_DIR:-./docker}", target: "/inputs/data/${RLDS_DIR:-}" }
      - { <<: *input, source: "${SVD_PATH:-./docker}", target: /inputs/svd }

  train:
    <<: *stage
    image: robostage-train
    build: { <<: *build, target: train }
    command: [make, train]
    environment:
      <<: *environment
      EXP:
      CONFIG:
      DATA_ROOT: ${DATA_ROOT:+/inputs/data/${DATA_ROOT}}
      PI05_BASE: ${PI05_BASE:+/inputs/base/${PI05_BASE}}
      WANDB_API_KEY:
      WANDB_BASE_URL:
      WANDB_MODE:
    volumes:
      - *cache
      - *outputs
      - { <<: *input, source: "${DATA_ROOT:-./docker}", target: "/inputs/data/${DATA_ROOT:-}" }
      - { <<: *input, source: "${PI05_BASE:-./docker}", target: "/inputs/base/${PI05_BASE:-}" }

  pbrl:
    <<: *stage
    image: robostage-pbrl
    build: { <<: *build, target: pbrl }
    command: [make, pbrl]
    environment:
      <<: *environment
      ENCODER:
      DATASET_1: ${DATASET_1:+/inputs/1/${DATASET_1}}
      DATASET_2: ${DATASET_2:+/inputs/2/${DATASET_2}}
      EXPERT: ${EXPERT:+/inputs/expert/${EXPERT}}
    volumes:
      - *cache
      - *outputs
      - { <<: *input, source: "${DATASET_1:-./docker}", target: "/inputs/1/${DATASET_1:-}" }
      - { <<: *input, source: "${DATASET_2:-./docker}", target: "/inputs/2/${DATASET_2:-}" }
      - { <<: *input, source: "${EXPERT:-./docker}", target: "/inputs/expert/${EXPERT:-}" }

  # `docker compose run --rm --service-ports review`. It needs no GPU.
  review:
    image: robostage-train
    build: { <<: *build, target: train }
    init: true
    user: ${HOST_UID:-1000}:${HOST_GID:-1000}
    security_opt: [label=disable]
    profiles: [review]
    command: [make, review]
    ports: ["127.0.0.1:${PORT:-8765}:${PORT:-8765}"]
    environment:
      <<: *environment
      ROBOSTAGE_PUBLISHED_PORT: ${PORT:-8765}
      DATA_ROOT: ${DATA_ROOT:+/inputs/data/${DATA_ROOT}}
    volumes:
      - *cache
      - *outputs
      - { <<: *input, source: "${DATA_ROOT:-./docker}", target: "/inputs/data/${DATA_ROOT:-}" }

volumes:
  cache:
    name: ${CACHE_VOLUME:-robostage-cache}

secrets:
  ca_bundle:
    file: ${CA_BUNDLE:-/dev/null}
