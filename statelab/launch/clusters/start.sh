#!/bin/bash
# In an unpacked shipment: install its requirements, fetch its data, and become `statelab run "$@"`.
set -e
trap 'exit 1' ERR # uv fails with 2, which would pass for bad input and not be retried
PATH=$PATH:$PWD/tools/bin
command -v uv >/dev/null || python3 -m pip install --quiet --target tools uv
uv venv --quiet --allow-existing --python "$(cat python-version.txt)" venv
uv pip install --quiet --python venv/bin/python --requirements requirements.txt
python=$PWD/venv/bin/python
export PYTHONPATH=$PWD
[ ! -e downloads.json ] || "$python" -m statelab.launch.clusters.data
mkdir -p user
cd user
exec "$python" -P -u -m statelab run "$@"
