# One target for each stage: preprocess, train and pbrl. They share everything up to and including torch.
ARG BASE_IMAGE=docker.io/library/debian:trixie-slim

# Only torch's own pins reach its layer, so that a change to another does not download CUDA again.
FROM ${BASE_IMAGE} AS torch-pins
COPY requirements/pins.txt /all.txt
RUN grep -E '^((torch|torchvision|triton|numpy|pillow|sympy|networkx|setuptools)==|cuda-|nvidia-)' /all.txt >/pins.txt

FROM ${BASE_IMAGE} AS torch
COPY --chmod=755 docker/install.sh /usr/local/bin/install.sh
# torch.compile needs a C++ compiler and Python's headers. Compose names inputs such as /inputs/data/../demos.
RUN --mount=type=secret,id=ca_bundle,mode=0444 \
    install.sh debian ca-certificates g++ make python3 python3-dev python3-venv \
    && install.sh uv \
    && useradd --uid 1000 robostage \
    && install -d -m 1777 /home/robostage /home/robostage/.cache /outputs \
    && install -d /inputs/data /inputs/base /inputs/1 /inputs/2 /inputs/expert
ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:${PATH}
WORKDIR /opt/robostage
COPY --from=torch-pins /pins.txt requirements/
COPY requirements/overrides.txt requirements/
# default, cpu, cu126, cu128... The wheels carry CUDA, so the base image needs none.
ARG TORCH_BACKEND=default
RUN --mount=type=secret,id=ca_bundle install.sh python torch torchvision
# HOME and USER serve any uid, including one with no account in the image.
ENV TORCH_BACKEND=${TORCH_BACKEND} HOME=/home/robostage USER=robostage LANG=C.UTF-8 PYTHONUNBUFFERED=1 \
    SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt \
    TORCHINDUCTOR_CACHE_DIR=/home/robostage/.cache/inductor NUMBA_CACHE_DIR=/home/robostage/.cache/numba \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics

# The packages are installed in editable mode before their sources arrive, so a source edit changes one layer.
FROM torch AS preprocess
COPY requirements/pins.txt requirements/
COPY packages/core/pyproject.toml packages/core/
COPY packages/preprocess/pyproject.toml packages/preprocess/
RUN --mount=type=secret,id=ca_bundle HOME=/root install.sh python -e packages/core -e packages/preprocess
ENV ROBOSTAGE_IMAGE=preprocess
USER 1000
CMD ["robostage", "preprocess", "--help"]
COPY --chmod=755 . ./

FROM torch AS train
# EGL draws on a GPU, and OSMesa without one. The container runtime adds NVIDIA's EGL library, but may not list it.
# NCCL loads libibverbs and the adapter's provider for InfiniBand and RoCE, and falls back to sockets without them.
RUN --mount=type=secret,id=ca_bundle,mode=0444 \
    install.sh debian libegl1 libgl1 libopengl0 libosmesa6 libibverbs1 ibverbs-providers \
    && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
       > /usr/share/glvnd/egl_vendor.d/10_nvidia.json
COPY requirements/pins.txt requirements/
COPY packages/core/pyproject.toml packages/core/
COPY packages/sim/pyproject.toml packages/sim/
COPY packages/train/pyproject.toml packages/train/
RUN --mount=type=secret,id=ca_bundle HOME=/root install.sh python -e packages/core -e packages/sim -e "packages/train[libero]"
ENV ROBOSTAGE_IMAGE=train
USER 1000
CMD ["robostage", "train", "--help"]
COPY --chmod=755 . ./

FROM torch AS pbrl
COPY requirements/pins.txt requirements/
COPY packages/core/pyproject.toml packages/core/
COPY packages/pbrl/pyproject.toml packages/pbrl/
RUN --mount=type=secret,id=ca_bundle HOME=/root install.sh python -e packages/core -e packages/pbrl
ENV ROBOSTAGE_IMAGE=pbrl
USER 1000
CMD ["robostage", "pbrl", "--help"]
COPY --chmod=755 . ./
