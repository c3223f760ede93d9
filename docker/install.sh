#!/usr/bin/env bash
# The build's downloads: `install.sh debian PACKAGE...`, `install.sh uv`, or `install.sh python REQUIREMENT...`.
set -euo pipefail

apt_flags=(-qq)
if [ -s /run/secrets/ca_bundle ]; then
  export SSL_CERT_FILE=/run/secrets/ca_bundle PIP_CERT=/run/secrets/ca_bundle
  apt_flags+=(-o Acquire::https::CAInfo=/run/secrets/ca_bundle)
fi

kind=$1
shift
case "$kind" in
  debian)
    apt-get "${apt_flags[@]}" update
    DEBIAN_FRONTEND=noninteractive apt-get "${apt_flags[@]}" install -y --no-install-recommends "$@" >/dev/null
    rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
    ;;
  uv)
    python3 -m venv /opt/venv
    /opt/venv/bin/pip install --quiet --no-cache-dir 'uv>=0.9'
    ;;
  python)
    flags=(--quiet --no-cache --compile-bytecode --override requirements/overrides.txt)
    if [ "$TORCH_BACKEND" = default ]; then
      flags+=(--constraint requirements/pins.txt)
    else # each build of torch brings its own CUDA libraries
      grep -Ev '^(cuda-|nvidia-)' requirements/pins.txt >/tmp/pins.txt
      flags+=(--constraint /tmp/pins.txt --torch-backend "$TORCH_BACKEND")
    fi
    uv pip install "${flags[@]}" "$@"
    ;;
esac
