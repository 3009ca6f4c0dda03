#!/bin/sh
# Installs the pinned peers of the cost benchmark under .tools/, each on its own.
# Usage: benchmarks/install.sh [smg] [vllm-router] [litellm] [nginx]    (all four by default)
set -eu
cd "$(dirname "$0")/.."
tools="$PWD/.tools"
python="${PYTHON:-python3}"

from_pypi() {
    folder="$tools/$1"
    if [ "$(cat "$folder/.pin" 2>/dev/null)" != "$2" ]; then
        echo "Installing $2"
        "$python" -m venv --clear "$folder"
        if command -v uv >/dev/null; then
            uv pip install --quiet --compile-bytecode --python "$folder/bin/python" "$2"
        else
            "$folder/bin/pip" install --quiet --disable-pip-version-check "$2"
        fi
        echo "$2" >"$folder/.pin"
    fi
    echo "$1: $folder"
}

find_nginx() {
    if command -v nginx >/dev/null; then
        echo "nginx: $(command -v nginx)"
        return
    fi
    if [ ! -x "$tools/nginx/bin/nginx" ]; then
        if ! command -v micromamba >/dev/null; then
            echo "nginx: put nginx or micromamba on PATH, and run this again" >&2
            exit 1
        fi
        echo "Installing $1"
        micromamba create --quiet --yes --prefix "$tools/nginx" --channel conda-forge "$1"
    fi
    echo "nginx: $tools/nginx"
}

[ $# -gt 0 ] || set -- smg vllm-router litellm nginx
mkdir -p "$tools"
for peer in "$@"; do
    case "$peer" in
    smg) from_pypi smg "smg==1.13.0" ;;
    vllm-router) from_pypi vllm-router "vllm-router==0.1.17" ;;
    litellm) from_pypi litellm "litellm[proxy]==1.108.0" ;;
    nginx) find_nginx "nginx=1.31.1" ;;
    *)
        echo "No peer is named $peer: choose from smg, vllm-router, litellm and nginx" >&2
        exit 2
        ;;
    esac
done
